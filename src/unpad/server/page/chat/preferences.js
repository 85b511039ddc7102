// Small values in localStorage, or in sessionStorage for this tab alone.

const PREFIX = "unpad.1."; // with the version of their format

// Where the browser blocks storage, the page works without them; history.js tells the user.
export function recall(name, area = "localStorage") {
  try {
    return JSON.parse(window[area].getItem(PREFIX + name));
  } catch {
    return null;
  }
}

/** Null forgets it. */
export function remember(name, value, area = "localStorage") {
  try {
    if (value === null) window[area].removeItem(PREFIX + name);
    else window[area].setItem(PREFIX + name, JSON.stringify(value));
  } catch (error) {
    console.warn(`Could not keep the ${name}: ${error}`);
  }
}
