// A form in which a question is written or edited: its text and its pictures.

import { iconButton, isComposing } from "./dom.js";
import { currentModel, takesPictures } from "./models.js";
import { clearNotice, showNotice } from "./notices.js";
import { readPicture, thumbnail } from "./pictures.js";

const touchOnly = matchMedia("(pointer: coarse)"); // whose keyboard has no Shift+Enter

export class Draft {
  #pictures = [];
  #reading = Promise.resolve();

  constructor(form, onSubmit) {
    this.text = form.querySelector("textarea");
    this.tray = form.querySelector(".pictures");
    form.onsubmit = async (event) => {
      event.preventDefault();
      await this.#reading;
      const question = { text: this.text.value, pictures: this.#pictures };
      if (question.text.trim() || question.pictures.length) onSubmit(question);
    };
    this.text.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || isComposing(event) || touchOnly.matches)
        return;
      event.preventDefault();
      form.requestSubmit();
    };
    this.text.onpaste = (event) => {
      // Spreadsheets copy a picture of the cells beside their text.
      const { files, types } = event.clipboardData;
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      this.attach(files);
    };
  }

  set({ text, pictures }) {
    this.text.value = text;
    this.#show(pictures);
  }

  attach(files) {
    if (!mayAttach()) return;
    for (const file of files) {
      this.#reading = this.#reading
        .then(() => readPicture(file))
        .then((picture) => this.#show([...this.#pictures, picture]))
        .catch((error) => showNotice("picture", error.message));
    }
  }

  #show(pictures) {
    this.#pictures = pictures;
    const items = pictures.map((picture) => {
      const remove = () => {
        this.#show(pictures.filter((each) => each !== picture));
        this.text.focus();
      };
      const item = thumbnail(picture);
      item.append(iconButton("close", `Remove ${picture.name}`, remove));
      return item;
    });
    this.tray.replaceChildren(...items);
  }
}

/** If not, the user is told why. */
export function mayAttach() {
  const model = currentModel();
  const refused = model && !takesPictures(model);
  if (refused) showNotice("picture", `${model.id} does not take pictures.`);
  else clearNotice("picture");
  return !refused;
}
