// The files that a snapshot has changed. Comparing takes a VM, so it waits for a click.

import { useState } from "preact/hooks";
import { call, get, path, sendWithKey, unless } from "./api.js";
import { Button } from "./feedback.js";
import { counted } from "./format.js";
import { html } from "./html.js";
import { link, quiet } from "./widgets.js";

const MAX_FILES = 500;
const MAX_LINES = 2000;
/** For how long a snapshot that is taken only to be compared is kept. */
const SNAPSHOT_SECONDS = 3600;

/** @param {string} patch */
function coloured(patch) {
  const lines = patch.split("\n");
  /** @param {string} line */
  const colourOf = (line) => (line.startsWith("+") ? "added" : line.startsWith("-") ? "deleted" : line.startsWith("@@") && "quiet");
  return html`<pre>${lines.slice(0, MAX_LINES).map((line) => html`<span class=${colourOf(line)}>${line}${"\n"}</span>`)}</pre>
    ${lines.length > MAX_LINES && quiet(`Only the first ${MAX_LINES} lines are shown.`)}`;
}

/** @param {{snapshot: string, change: FileChange}} props */
function File({ snapshot, change }) {
  const [patch, setPatch] = useState(/** @type {string | null} */ (null));
  const read = async () => setPatch(await (await sendWithKey(path`/aenv/v1/templates/${snapshot}/patch?path=${change.path}`)).text());
  return html`<li>
    <div class="row">
      <span class="change ${change.change}">${change.change}</span> <code>${change.path}</code>
      ${change.type === "file" && html`<${Button} work=${read} isOff=${patch !== null}>Show patch<//>`}
    </div>
    ${patch !== null && (patch ? coloured(patch) : quiet("Its content is the same."))}
  </li>`;
}

/**
 * @param {object} props
 * @param {string} [props.sandbox] One that runs, and so can be compared as it is now.
 * @param {string[]} props.snapshots Oldest first. The newest that still exists is compared.
 */
export function Changes({ sandbox, snapshots }) {
  const [found, setFound] = useState(/** @type {{snapshot: string, changes: FileChange[]} | null} */ (null));
  /** @param {string} snapshot */
  const compare = async (snapshot) => setFound({ snapshot, changes: await get(path`/aenv/v1/templates/${snapshot}/diff`) });
  async function compareNewest() {
    for (const snapshot of snapshots.toReversed()) {
      if (await unless(404, get(path`/aenv/v1/templates/${snapshot}`))) return compare(snapshot);
    }
    throw new Error("Its snapshots have all been deleted.");
  }
  /** @param {string} id */
  async function compareNow(id) {
    /** @type {{snapshotID: string}} */
    const taken = await call("POST", path`/sandboxes/${id}/snapshots`, { memory: false, ttlSeconds: SNAPSHOT_SECONDS });
    await compare(taken.snapshotID);
  }
  if (!sandbox && !snapshots.length) return quiet("It has no snapshot and does not run, so there are no files to compare.");
  const files = found?.changes.filter((it) => it.type !== "directory" || it.change !== "changed") ?? [];
  return html`<div class="row">
      ${snapshots.length > 0 && html`<${Button} work=${compareNewest}>Compare the snapshot<//>`}
      ${sandbox && html`<${Button} work=${() => compareNow(sandbox)}>Take a snapshot and compare<//>`}
    </div>
    ${found
      ? html`<p>${link("templates", found.snapshot)} differs from its template in ${counted(files.length, "path")}.</p>
          <ul class="files">
            ${files.slice(0, MAX_FILES).map((change) => html`<${File} key=${found.snapshot + change.path} snapshot=${found.snapshot} change=${change} />`)}
          </ul>
          ${files.length > MAX_FILES && quiet(`Only the first ${MAX_FILES} are shown. The command "aenv diff" lists all.`)}`
      : quiet("This lists the files that differ from the template.")}`;
}
