// Calls to the server. The key lasts as long as the tab, and goes only into a header.

/** A reply with a status of failure. */
export class ApiError extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const key = {
  get: () => sessionStorage.getItem("key"),
  /** @param {string | null} text */
  set(text) {
    if (text) sessionStorage.setItem("key", text);
    else sessionStorage.removeItem("key");
    dispatchEvent(new Event("keychange"));
  },
};

/** A template tag that escapes what is put into a path. @param {TemplateStringsArray} parts @param {(string | number)[]} values */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

/** Leaves out the parameters that are empty. @param {string} target @param {Record<string, string | undefined>} query */
export function withQuery(target, query) {
  const text = new URLSearchParams(Object.entries(query).flatMap(([name, value]) => (value ? [[name, value]] : []))).toString();
  return text ? `${target}?${text}` : target;
}

/** @param {string} target @param {RequestInit} options */
export async function send(target, options) {
  const response = await fetch(`..${target}`, { ...options, credentials: "omit", redirect: "error", cache: "no-store" }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (response.ok) return response;
  const { message } = await response.json().catch(() => ({}));
  throw new ApiError(response.status, message ?? `The server answered ${response.status}.`);
}

/** @param {string} target @param {RequestInit} [options] */
export async function sendWithKey(target, options) {
  const used = key.get();
  try {
    return await send(target, { ...options, headers: { "X-API-KEY": used ?? "" } });
  } catch (error) {
    if (error instanceof ApiError && error.status === 401 && key.get() === used) key.set(null);
    throw error;
  }
}

/** @template T @param {string} method @param {string} target @param {object} [body] @returns {Promise<T>} */
export async function call(method, target, body) {
  const response = await sendWithKey(target, { method, body: body && JSON.stringify(body) });
  return response.status === 204 ? /** @type {T} */ (null) : response.json();
}

/** @template T @param {string} target @param {AbortSignal} [signal] @returns {Promise<T>} */
export const get = async (target, signal) => (await sendWithKey(target, { signal })).json();

/** Gives null for a reply with this status. @template T @param {number} status @param {Promise<T>} reply */
export const unless = (status, reply) => reply.catch((error) => (error.status === status ? null : Promise.reject(error)));

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));
