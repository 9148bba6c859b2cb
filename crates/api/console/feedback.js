// Questions to the user, and the results of their actions. Both appear over the page, wherever it is scrolled to.

import { createContext } from "preact";
import { useContext, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { messageOf } from "./api.js";
import { html } from "./html.js";
import { refreshAll } from "./poll.js";

/**
 * @typedef {{title: string, text: string, verb: string, isDangerous?: boolean, minutes?: {initial?: number, isOptional?: boolean}}} Question
 * @typedef {(question: Question) => Promise<{seconds?: number} | null>} Ask Gives null if the user cancels.
 * @typedef {{content: Child, isError: boolean}} Notice
 * @typedef {{ask: Ask, tell: (notice: Notice | null) => void}} Feedback
 */

const FeedbackContext = createContext(/** @type {Feedback} */ ({ ask: async () => null, tell() {} }));

/** The second click of a double click would land on whatever the first has put there. @param {MouseEvent} event */
function ignoreRepeat(event) {
  if (event.detail > 1) {
    event.preventDefault();
    event.stopPropagation();
  }
}

/** @param {{question: Question, answer: (given: Awaited<ReturnType<Ask>>) => void}} props */
function Dialog({ question: { title, text, verb, isDangerous, minutes }, answer }) {
  const dialog = useRef(/** @type {HTMLDialogElement | null} */ (null));
  useLayoutEffect(() => dialog.current?.showModal(), []);
  function close() {
    const given = dialog.current?.querySelector("input")?.valueAsNumber;
    answer(dialog.current?.returnValue ? { seconds: given ? Math.ceil(given * 60) : undefined } : null);
  }
  return html`<dialog ref=${dialog} onClose=${close} onClickCapture=${ignoreRepeat} aria-label=${title}>
    <form method="dialog">
      <h2>${title}</h2>
      <p>${text}</p>
      ${minutes &&
      html`<label class="row">
        Minutes
        <input type="number" min="0.1" max="10000000" step="any" required=${!minutes.isOptional} defaultValue=${minutes.initial} />
      </label>`}
      <div class="row end">
        <button type="button" onClick=${() => dialog.current?.close()}>Cancel</button>
        <button value="yes" class=${isDangerous ? "danger" : "primary"}>${verb}</button>
      </div>
    </form>
  </dialog>`;
}

/** @param {{children: Child}} props */
export function WithFeedback({ children }) {
  const [dialog, setDialog] = useState(/** @type {Child} */ (null));
  const [notice, tell] = useState(/** @type {Notice | null} */ (null));
  /** @type {Ask} */
  const ask = (question) =>
    new Promise((answer) => setDialog(html`<${Dialog} question=${question} answer=${answer} />`)).finally(() => setDialog(null));
  return html`<${FeedbackContext.Provider} value=${useMemo(() => ({ ask, tell }), [])}>
    ${children}${dialog}
    ${notice &&
    html`<div class="notice ${notice.isError ? "error" : ""}" role=${notice.isError ? "alert" : "status"}>
      <span>${notice.content}</span>
      <button onClick=${() => tell(null)}>Dismiss</button>
    </div>`}
  <//>`;
}

/**
 * What `work` returns or throws is shown as a notice. The button is never really disabled, which would take its focus.
 * @param {{work: (ask: Ask) => Promise<Child | void>, isOff?: boolean, isDangerous?: boolean, children: Child}} props
 */
export function Button({ work, isOff, isDangerous, children }) {
  const { ask, tell } = useContext(FeedbackContext);
  const [isBusy, setBusy] = useState(false);
  const running = useRef(false);
  async function click() {
    if (isOff || running.current) return;
    setBusy((running.current = true));
    tell(null);
    try {
      const content = await work(ask);
      if (content) tell({ content, isError: false });
    } catch (error) {
      tell({ content: messageOf(error), isError: true });
    }
    setBusy((running.current = false));
    refreshAll();
  }
  return html`<span onClickCapture=${ignoreRepeat}>
    <button class=${isDangerous && "danger"} aria-disabled=${Boolean(isOff) || isBusy} aria-busy=${isBusy} onClick=${click}>${children}</button>
  </span>`;
}
