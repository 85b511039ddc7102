// Keeps the end of the transcript in view as it grows, unless the reader has scrolled away.

import { $ } from "./dom.js";

const NEAR_PX = 32;
const scroller = $("scroller");
const distanceToEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
let following = true;
let lastTop = 0;

export function setFollowing(on) {
  following = on;
  update();
}

export function setUpScrolling() {
  scroller.onscroll = update;
  $("latest").onclick = () => {
    setFollowing(true);
    scroller.focus();
  };
  const observer = new ResizeObserver(update);
  for (const watched of [scroller, $("log")]) observer.observe(watched);
}

function update(cause) {
  // Content that shrinks moves the position up too, but leaves it at the end.
  const moved = cause ? scroller.scrollTop - lastTop : 0;
  if (moved < 0 && distanceToEnd() > 1) following = false;
  if (moved > 0 && distanceToEnd() < NEAR_PX) following = true;
  if (following) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  $("latest").hidden = distanceToEnd() < NEAR_PX;
}
