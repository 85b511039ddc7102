"""Copies the chat page's libraries, unmodified, from their npm releases into the package.

    python tools/update_page_libraries.py markdown-it@latest @highlightjs/cdn-assets@latest

A library that is not named keeps its version. vendor/versions.json records each version and each
file's SHA-256, which the tests check.
"""

import argparse
import hashlib
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

VENDOR = Path(__file__).parents[1] / "src/unpad/server/page/vendor"
RECORD = VENDOR / "versions.json"
# Each library's module and its name here, then the packages that are bundled in that module.
LIBRARIES = {
    "markdown-it": (
        "dist/browser/markdown-it.esm.min.mjs",
        "markdown-it.js",
        ["entities", "linkify-it", "mdurl", "punycode.js", "uc.micro"],
    ),
    "@highlightjs/cdn-assets": ("es/highlight.min.js", "highlight.js", []),
}


def copy_library(modules: Path, package: str) -> dict[str, str]:
    source, name, bundled = LIBRARIES[package]
    copy = Path(shutil.copyfile(modules / package / source, VENDOR / name))
    licences = [
        f"==== {each} ====\n\n{next((modules / each).glob('LICENSE*')).read_text().strip()}\n"
        for each in (package, *bundled)
    ]
    copy.with_suffix(".LICENSE").write_text("\n".join(licences))
    return {
        "version": json.loads((modules / package / "package.json").read_bytes())["version"],
        "source": source,
        "file": name,
        "sha256": hashlib.sha256(copy.read_bytes()).hexdigest(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*", metavar="NAME@VERSION")
    wanted = {
        name: f"{name}@{it['version']}" for name, it in json.loads(RECORD.read_text()).items()
    }
    for release in parser.parse_args().releases:
        if (name := release.rpartition("@")[0]) not in LIBRARIES:
            parser.error(f"{release} is not NAME@VERSION for one of {', '.join(LIBRARIES)}")
        wanted[name] = release
    with tempfile.TemporaryDirectory() as folder:
        install = ["npm", "install", "--prefix", folder, "--ignore-scripts", "--no-audit"]
        subprocess.run([*install, *wanted.values()], check=True)
        record = {name: copy_library(Path(folder, "node_modules"), name) for name in LIBRARIES}
    RECORD.write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    main()
