// A case's images: one large view, and buttons for the other views and for the findings' maps.

import { lazyImages, loadImage, onlyLatest } from "./api.js";
import { $, complain, element, span } from "./dom.js";

const restartPicture = onlyLatest(), restartViews = onlyLatest(), restartMaps = onlyLatest();
let key, views, names, view, maps, chosen, last;

/** `offered` lists the maps, each with its concept's `name`, a `value` and their `column`. */
export function showViews(found, offered) {
  [key, views, view, maps, chosen, last] = [found.key, found.views, 0, offered, null, null];
  names = found.facts.views;
  $("picture").hidden = !views;
  $("picture").removeAttribute("src"); // The previous subject must never stand beside this answer.
  const image = lazyImages(restartViews());
  const numbers = views > 1 ? [...Array(views).keys()] : [];
  $("views").replaceChildren(...numbers.map((n) => tile(image(path(n)), () => chooseView(n), names[n] ?? `View ${n + 1}`)));
  chooseView(0);
}

/** A corrected categorical finding has another value, and so another map. */
export function offerMaps(offered) {
  if (offered.every((map, at) => map.column === maps[at].column)) return;
  maps = offered;
  chooseView(view);
}

export function toggleMap(name = last ?? maps[0]?.name) {
  [chosen, last] = [name === chosen ? null : name, name];
  draw();
}

function chooseView(number) {
  view = number;
  const image = lazyImages(restartMaps());
  const tiles = maps.map((map) => tile(image(path(view, map)), () => toggleMap(map.name), map.name, map.value));
  $("maps").replaceChildren(...tiles);
  draw();
}

function draw() {
  if (!views) {
    $("caption").textContent = "This model reads embeddings, so there is no image and no map to show.";
    return;
  }
  const map = maps.find((own) => own.name === chosen);
  $("picture").alt = `View ${view + 1} of ${views}${names[view] ? ` (${names[view]})` : ""}`;
  $("caption").textContent = map
    ? `Map of ${map.name}: ${map.value}. A doubted finding is faint.`
    : `${$("picture").alt}${maps.length ? ". Choose a finding to see its map." : ""}`;
  [...$("views").children].forEach((button, at) => (button.ariaPressed = at === view));
  [...$("maps").children].forEach((button, at) => (button.ariaPressed = maps[at] === map));
  loadImage($("picture"), path(view, map), restartPicture()).catch(complain);
}

const path = (number, map) =>
  `cases/${key}/views/${number}${map ? `?${new URLSearchParams({ map: map.column })}` : ""}`;
const tile = (image, onclick, ...words) =>
  element("button", { onclick, title: words.join(": ") }, image, ...words.map((word) => span("line", word)));
