// The lists of containers, volumes and secrets.

import { bytes, time } from "../format.js";
import { html } from "../html.js";
import { Search, useList } from "../list.js";
import { loaded, useGet } from "../poll.js";
import { link, state, table } from "../widgets.js";

/** @type {Record<string, (it: Container) => Child>} */
export const CONTAINER_COLUMNS = {
  Name: (it) => html`<span class="wraps">${it.name}</span>`,
  Image: (it) => html`<span class="wraps">${it.image}</span>`,
  State: (it) => state(it.state),
  "Exit code": (it) => html`<span class=${it.exitCode && "error"}>${it.exitCode}</span>`,
};

/** @param {Route} route */
export const ContainerList = ({ query }) =>
  useList({
    target: "/aenv/v1/containers",
    filter: { search: query.search },
    pages: query.pages,
    controls: html`<${Search} name="search" value=${query.search} label="Search" hint="Part of the name of a container or of a Compose project" />`,
    idOf: (/** @type {Container} */ it) => it.name,
    columns: { ...CONTAINER_COLUMNS, Sandbox: (it) => link("sandboxes", it.sandboxID) },
  });

export function VolumeList() {
  /** @type {Poll<Volume[]>} */
  const poll = useGet("/volumes");
  return html`<section>
    ${loaded(poll, (volumes) =>
      table(volumes, (it) => it.volumeID, {
        Name: (it) => html`<span class="wraps">${it.name}</span>`,
        ID: (it) => html`<code>${it.volumeID}</code>`,
        Used: (it) => bytes(it.usedBytes),
        Limit: (it) => bytes(it.maxBytes),
      }),
    )}
  </section>`;
}

/** @param {Route} route */
export const SecretList = ({ query }) =>
  useList({
    target: "/secrets",
    filter: {},
    pages: query.pages,
    count: "Nobody can read a secret's value back.",
    idOf: (/** @type {Secret} */ it) => it.secretID,
    columns: {
      Name: (it) => html`<span class="wraps">${it.name}</span>`,
      Version: (it) => it.currentVersion,
      Changed: (it) => time(it.updatedAt),
    },
  });
