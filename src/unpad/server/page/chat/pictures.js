// Turns a user's file into a data URL that the server can read and that keeps requests small.

import { element } from "./dom.js";

// Every request holds all of the conversation's pictures, and the server's default limit is 16 MiB.
const MAX_BYTES = 1 << 20;
const MAX_SIDE = 2048;
const PLAIN_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];

export async function readPicture(file) {
  const name = file.name || "picture";
  const image = new Image();
  try {
    image.src = await dataUrl(file);
    await image.decode();
  } catch {
    throw new Error(`${name} is not a picture that this browser can read.`);
  }
  const scale = Math.min(1, MAX_SIDE / Math.max(image.width, image.height));
  const fits = scale === 1 && file.size <= MAX_BYTES && PLAIN_TYPES.includes(file.type);
  return { name, url: fits ? image.src : asJpeg(image, scale) };
}

export const thumbnail = ({ name, url }) =>
  element("li", {}, element("img", { src: url, alt: name }));

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = reject;
    reader.readAsDataURL(file);
  });
}

function asJpeg(image, scale) {
  const [width, height] = [image.width, image.height].map((n) =>
    Math.max(1, Math.round(n * scale)),
  );
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), {
    fillStyle: "white", // JPEG would make what is transparent black
    imageSmoothingQuality: "high",
  });
  context.fillRect(0, 0, width, height);
  context.drawImage(image, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}
