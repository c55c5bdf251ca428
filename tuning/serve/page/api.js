// Requests to the server. Each carries the token, so images are fetched and not linked.

import { complain } from "./dom.js";

/** Moves the link's token out of the address bar. Says whether there was one. */
export function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    localStorage.setItem("token", token);
    history.replaceState(null, "", location.pathname);
  }
  return Boolean(token);
}

export async function request(path, options = {}) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("token")}` };
  const response = await fetch(`api/${path}`, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server does not answer. Start it again.");
  });
  if (response.ok) return response;
  const fallback = { error: `The server failed with status ${response.status}.` };
  throw new Error((await response.json().catch(() => fallback)).error);
}

export const json = async (path, options) => (await request(path, options)).json();

export async function loadImage(image, path, signal) {
  const address = URL.createObjectURL(await (await request(path, { signal })).blob());
  image.onload = image.onerror = () => URL.revokeObjectURL(address);
  image.src = address;
}

/** Gives a function that loads an image once it is nearly in sight, until `signal` aborts. */
export function lazyImages(signal) {
  // A browser has six connections to a server, and a correction must not wait for one.
  const paths = new Map(), lanes = [Promise.resolve(), Promise.resolve()];
  const observer = new IntersectionObserver(
    (entries) => {
      for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
        observer.unobserve(target);
        lanes.push(lanes.shift().then(() => loadImage(target, paths.get(target), signal).catch(complain)));
      }
    },
    { rootMargin: "200px" },
  );
  signal.addEventListener("abort", () => observer.disconnect());
  return (path) => {
    const image = Object.assign(new Image(), { alt: "" });
    paths.set(image, path);
    observer.observe(image);
    return image;
  };
}

/** Gives a function that aborts its previous signal and returns a new one. */
export function onlyLatest() {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return controller.signal;
  };
}
