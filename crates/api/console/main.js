// Signing in, and the frame around the page that the address asks for.

import { render } from "preact";
import { useErrorBoundary, useState } from "preact/hooks";
import { key, messageOf, send } from "./api.js";
import { WithFeedback } from "./feedback.js";
import { time } from "./format.js";
import { html } from "./html.js";
import { BuildPage, BuildList } from "./pages/builds.js";
import { JobPage, JobList } from "./pages/jobs.js";
import { Overview } from "./pages/overview.js";
import { ContainerList, SecretList, VolumeList } from "./pages/resources.js";
import { SandboxPage } from "./pages/sandbox.js";
import { SandboxList } from "./pages/sandboxes.js";
import { TemplatePage, TemplateList } from "./pages/templates.js";
import { Stale, useGet } from "./poll.js";
import { address, useRoute } from "./route.js";
import { card, quiet } from "./widgets.js";

const PROBE_TIMEOUT_MS = 5000;

/** @typedef {(route: Route) => Child} Page */
/** Each tab's list, and the page of one of its items. @type {Map<string, [Page, Page?]>} */
const VIEWS = new Map([
  ["overview", [Overview]],
  ["jobs", [JobList, JobPage]],
  ["sandboxes", [SandboxList, SandboxPage]],
  ["containers", [ContainerList]],
  ["templates", [TemplateList, TemplatePage]],
  ["builds", [BuildList, BuildPage]],
  ["volumes", [VolumeList]],
  ["secrets", [SecretList]],
]);

/** @param {string} name */
const titleOf = (name) => name[0].toUpperCase() + name.slice(1);

function SignIn() {
  const [error, setError] = useState("");
  /** @param {SubmitEvent & {currentTarget: HTMLFormElement}} event */
  async function submit(event) {
    event.preventDefault();
    const text = event.currentTarget.querySelector("input")?.value.trim() ?? "";
    const checking = send("/aenv/v1/info", { headers: { "X-API-KEY": text }, signal: AbortSignal.timeout(3 * PROBE_TIMEOUT_MS) });
    await checking.then(() => key.set(text), (error) => setError(messageOf(error)));
  }
  return html`<header><strong>aenv</strong></header>
    <main class="entry">
      <section>
        <h2>Sign in</h2>
        <form class="row" onSubmit=${submit}>
          <input type="password" aria-label="API key" placeholder="API key" autocomplete="off" required autofocus />
          <button class="primary">Sign in</button>
        </form>
        ${error && html`<p class="error" role="alert">${error}</p>`} ${quiet(html`<code>aenv env</code> prints the server's own key.`)}
      </section>
    </main>`;
}

/** @param {{route: Route | null}} props */
function Content({ route }) {
  const [failure] = useErrorBoundary((error) => reportError(error));
  const page = route && VIEWS.get(route.view)?.[route.item ? 1 : 0];
  if (failure) return card("This page has failed", quiet(messageOf(failure)));
  if (!page) return card("There is no such page", html`<a href=${address("overview")}>Go to the overview.</a>`);
  return html`<${page} ...${route} />`;
}

function Console() {
  const route = useRoute();
  const { error, readAt } = useGet("/aenv/v1/info", { timeoutMs: PROBE_TIMEOUT_MS });
  /** @param {string} view */
  const tab = (view) => html`<a href=${address(view)} aria-current=${view === route?.view ? "page" : undefined}>${titleOf(view)}</a>`;
  return html`<header>
      <strong>aenv</strong>
      <nav>${[...VIEWS.keys()].map(tab)}</nav>
      <button onClick=${() => key.set(null)}>Sign out</button>
    </header>
    ${error && html`<p class="banner" role="alert">${error} ${readAt && `This page is as of ${time(readAt)}.`}</p>`}
    <main class=${error && "dimmed"}>
      <${Stale.Provider} value=${Boolean(error)}><${Content} key="${route?.view}/${route?.item}" route=${route} /><//>
    </main>`;
}

const show = () => render(key.get() ? html`<${WithFeedback}><${Console} /><//>` : html`<${SignIn} />`, document.body);
addEventListener("keychange", show);
show();
