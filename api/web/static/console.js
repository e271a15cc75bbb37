// Adds to pages that work without it: answering in place, `/` for search, the way back to a list,
// and following a live run.

import "./answers.js";

const POLL_MS = 1000;
const SLOWEST_MS = 15000;
const NEAR_PX = 48;

addEventListener("keydown", (event) => {
  const search = document.getElementById("search");
  const typing = event.target.closest("input, textarea, select");
  if (event.key === "/" && search && !typing && !event.ctrlKey && !event.metaKey && !event.altKey) {
    event.preventDefault();
    search.focus();
    search.select();
  }
});

// A breadcrumb leads to its list with the filters and the page that the reader left it with, in this tab.
for (const address of [document.referrer, location.href].filter(Boolean).map((each) => new URL(each))) {
  const isList = address.origin === location.origin && /^\/ui\/(causes)?$/.test(address.pathname);
  if (isList) sessionStorage.setItem(`list ${address.pathname}`, address.search);
}
for (const crumb of document.querySelectorAll("a[data-list]")) {
  crumb.search = sessionStorage.getItem(`list ${crumb.pathname}`) ?? "";
}

// Makes `old` look like `fresh` and keeps every node that it can, with its focus, selection and open state.
function merge(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.hasAttribute("data-own") || old.isEqualNode(fresh)) return;
  if (old.hasAttribute("data-keep")) return mergeQuestions(old, fresh);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const keyOf = (node) => node.id || node.nodeName;
  const spare = Map.groupBy(old.childNodes, keyOf);
  const wanted = [...fresh.childNodes].map((child) => {
    const kept = spare.get(keyOf(child))?.shift();
    if (kept) merge(kept, child);
    return kept ?? child;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let place = old.firstChild;
  for (const node of wanted) {
    if (node === place) place = place.nextSibling;
    else if (node.nodeType === Node.ELEMENT_NODE && node.parentNode === old) {
      // Moving an element would take its focus away, so what stands before it goes instead.
      while (place && place !== node) {
        const passed = place;
        place = place.nextSibling;
        passed.remove();
      }
      place = node.nextSibling;
    } else old.insertBefore(node, place);
  }
}

// A question is never changed or taken away, or a click meant for one could land on another.
function mergeQuestions(old, fresh) {
  const asked = new Set([...fresh.children].map((card) => card.id));
  for (const card of old.children) {
    if (asked.has(card.id) || card.matches(".gone, .answered, .sending")) continue;
    card.classList.add("gone");
    card.removeAttribute("id");
    card.querySelector(".tag").textContent = "no longer waits";
    for (const button of card.querySelectorAll("button")) button.disabled = true;
  }
  old.append(...[...fresh.children].filter((card) => !document.getElementById(card.id)));
}

const inView = (node) => node.getBoundingClientRect().bottom > 0 && node.getBoundingClientRect().top < innerHeight;

function keepingPlace(change) {
  const candidates = [document.activeElement.closest(".ask"), ...document.querySelectorAll(".ask, .entry")];
  const seen = candidates.find((node) => node && inView(node));
  const anchor = document.querySelector(".ask:hover") ?? ((scrollY > 0 || seen?.matches(".ask")) && seen);
  const top = anchor && anchor.getBoundingClientRect().top;
  change();
  if (!anchor?.isConnected) return;
  scrollBy(0, anchor.getBoundingClientRect().top - top);
  // At the top of the page there is nowhere to scroll to, so what has shrunk above a card is made up for.
  const risen = top - anchor.getBoundingClientRect().top;
  const asks = anchor.closest("#asks");
  if (asks && risen > 0) asks.style.paddingTop = `${(parseFloat(asks.style.paddingTop) || 0) + risen}px`;
}

async function read(address) {
  const reply = await fetch(address, { redirect: "manual", signal: AbortSignal.timeout(60000) });
  if (reply.type === "opaqueredirect") throw new Error("Signed out: reload to sign in", { cause: "session" });
  if (!reply.ok) throw new Error(reply.statusText);
  return reply.text();
}

// The end of the timeline: whether the reader is there, and how many events have come since they were.
class Newest {
  constructor(run) {
    this.run = run;
    this.link = run.querySelector("#news a");
    this.seenSeq = Number(run.dataset.seq);
    addEventListener("scroll", () => this.signal(), { passive: true });
    this.link.addEventListener("click", (event) => {
      if (!("showsEnd" in run.dataset)) return;
      event.preventDefault();
      this.show();
    });
  }

  get lastStep() {
    return [...this.run.querySelectorAll(".step")].at(-1);
  }

  get isInView() {
    const bottom = this.lastStep?.getBoundingClientRect().bottom ?? 0;
    return "showsEnd" in this.run.dataset && bottom <= innerHeight + NEAR_PX;
  }

  show() {
    const below = (this.lastStep?.getBoundingClientRect().bottom ?? 0) - innerHeight + NEAR_PX;
    if (below > 0) scrollBy(0, below);
    this.signal();
  }

  signal() {
    if (this.isInView) this.seenSeq = Number(this.run.dataset.seq);
    const count = this.run.dataset.seq - this.seenSeq;
    const words = count ? `${count.toLocaleString("en")} new ${count === 1 ? "event" : "events"} ↓` : "";
    this.link.hidden = !count;
    if (this.link.textContent !== words) this.link.textContent = words;
  }
}

// A reader at the end moves on with it. Any other keeps their place, and so does one who has a question in view.
async function refresh(run, newest) {
  const seesQuestion = () => [...run.querySelectorAll(".ask")].some(inView);
  const movesOn = () => newest.isInView && !seesQuestion();
  const address = new URL(run.dataset.pageUrl, location);
  const reading = [...run.querySelectorAll(".entry")].find(inView);
  if (reading && scrollY > 0 && !movesOn()) address.searchParams.set("reading", reading.id.slice(1));
  const page = new DOMParser().parseFromString(await read(address), "text/html");
  const wasAtEnd = movesOn();
  keepingPlace(() => merge(run, page.getElementById("run")));
  if (wasAtEnd && !seesQuestion()) newest.show();
  newest.signal();
}

async function follow(run) {
  const newest = new Newest(run);
  const isFirstLook = performance.getEntriesByType("navigation")[0]?.type === "navigate";
  if (location.hash === "#newest" || ("opensAtEnd" in run.dataset && isFirstLook && !location.hash)) newest.show();
  const status = document.getElementById("following");
  const say = (words, live) => {
    if (status.textContent !== words) status.textContent = words;
    status.classList.toggle("live", live);
  };
  // An observed run that holds no end has mostly ended long ago, so it counts as live only once it has grown.
  let hasGrown = false;
  const sayLive = () => {
    const pill = run.querySelector("#head .pill:is(.running, .waiting, .unended)");
    const open = Boolean(pill) && (hasGrown || !pill.matches(".observed"));
    say(open ? "Following" : "", open);
  };
  sayLive();
  for (let pause = POLL_MS; ; ) {
    await new Promise((resolve) => setTimeout(resolve, pause));
    if (document.hidden) continue;
    const began = performance.now();
    try {
      if ((await read(run.dataset.pulseUrl)) !== run.dataset.pulse) {
        await refresh(run, newest);
        hasGrown = true;
      }
      sayLive();
      // A follower takes at most a fifth of a server thread, however long the run is.
      pause = Math.min(Math.max(POLL_MS, 4 * (performance.now() - began)), SLOWEST_MS);
    } catch (error) {
      say(error.cause === "session" ? error.message : "Connection lost: trying again", false);
      pause = Math.min(2 * pause, SLOWEST_MS);
    }
  }
}

const run = document.getElementById("run");
if (run) follow(run);
