// Sends a card's answer without leaving the page, so that no other card moves and nothing typed is lost.

const several = document.querySelector(".several");
const picked = () => [...document.querySelectorAll(".pick :checked:enabled")].map((box) => box.form);
const draftKey = (form) => `reason ${form.closest(".ask").id}`;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const problem = (...words) => element("p", { className: "notice problem warn", role: "alert" }, ...words);
const link = (href, words) => element("a", { href, target: "_blank" }, words);

async function post(form, answer, reason) {
  const body = new URLSearchParams(new FormData(form));
  body.set("answer", answer);
  if (!body.get("reason").trim()) body.set("reason", reason);
  const address = new URL(form.action);
  address.searchParams.delete("back");
  const reply = await fetch(address, { method: "POST", body, signal: AbortSignal.timeout(60000) });
  return new DOMParser().parseFromString(await reply.text(), "text/html");
}

// Another tab may have begun a new session, with another name and form token.
function adoptSession(page) {
  const who = page.querySelector(".who");
  if (!who) return;
  document.querySelector(".who span").replaceWith(who.querySelector("span"));
  for (const field of document.getElementsByName("csrf")) field.value = who.elements.csrf.value;
}

// The card keeps its size, so that the cards below it stay where they are.
function settle(form, outcome) {
  const card = form.closest(".ask");
  const panel = element("div", { className: "answer", tabIndex: -1 }, outcome);
  const hadFocus = form.contains(document.activeElement);
  panel.style.height = `${form.getBoundingClientRect().height}px`;
  sessionStorage.removeItem(draftKey(form));
  form.replaceWith(panel);
  card.classList.add("answered");
  card.querySelector(".tag")?.replaceChildren("answered");
  if (hadFocus) panel.focus({ preventScroll: true });
}

function refuse(form, page) {
  const notice = page.querySelector(".problem") ?? problem(page.querySelector(".empty")?.textContent ?? "");
  if (page.querySelector(".signin")) {
    notice.replaceChildren("You are signed out, so nothing was changed. ", link("signin", "Sign in"), ", and answer again.");
  } else if (notice.matches(".stale")) {
    notice.append(link(form.action, "See how it stands now"));
  }
  form.append(notice);
}

async function send(form, answer, reason = "") {
  const card = form.closest(".ask");
  if (card.matches(".sending, .answered, .gone")) return;
  card.classList.add("sending");
  // It never gets shorter, or the next card would rise.
  form.style.minHeight = `${form.getBoundingClientRect().height}px`;
  form.querySelector(".problem")?.remove();
  try {
    const page = await post(form, answer, reason);
    const outcome = page.querySelector(".notice.outcome");
    adoptSession(page);
    if (outcome) settle(form, outcome);
    else refuse(form, page);
  } catch {
    form.append(problem("No reply came, so this may or may not be recorded. It is safe to answer again."));
  }
  card.classList.remove("sending");
  countPicked();
}

function countPicked() {
  if (!several) return;
  const count = picked().length;
  several.querySelector("output").value = `${count} selected`;
  for (const button of several.querySelectorAll("button")) button.disabled = !count;
}

addEventListener("submit", (event) => {
  if (!event.target.matches(".ask .answer:not([data-leaves-page])")) return;
  event.preventDefault();
  send(event.target, event.submitter.value);
});

addEventListener("input", ({ target }) => {
  if (target.matches(".ask[id] [name=reason]")) sessionStorage.setItem(draftKey(target.form), target.value);
  countPicked();
});

several?.addEventListener("click", async ({ target }) => {
  if (!target.dataset.answer) return;
  const forms = picked();
  const reason = several.querySelector("input").value;
  for (const form of forms) form.querySelector(".pick input").checked = false;
  countPicked();
  for (const form of forms) await send(form, target.dataset.answer, reason);
  const answered = forms.filter((form) => !form.isConnected).length;
  if (!picked().length) several.querySelector("output").value = `${answered} of ${forms.length} done`;
});

for (const form of document.querySelectorAll(".ask[id] form.answer")) {
  const { reason } = form.elements;
  // It may have been typed before this script came.
  if (reason.value) sessionStorage.setItem(draftKey(form), reason.value);
  else reason.value = sessionStorage.getItem(draftKey(form)) ?? "";
  const left = form.dataset.secondsLeft * 1000;
  // A timer cannot be set for longer than this.
  if (left < 2 ** 31) {
    setTimeout(() => {
      if (!form.isConnected) return;
      form.closest(".ask").querySelector(".tag").textContent = "expired";
      for (const control of form.querySelectorAll("button, .pick input")) control.disabled = true;
      countPicked();
    }, left);
  }
}

// A page that got shorter at its end would scroll, and bring other buttons under the pointer.
if (document.querySelector(".ask, #asks")) {
  addEventListener("pointerdown", () => (document.body.style.minHeight = `${scrollY + innerHeight}px`));
}
