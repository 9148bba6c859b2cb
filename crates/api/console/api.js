// Calls to the server. The key lasts as long as the tab, and goes only into a header.

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const key = {
  get: () => sessionStorage.getItem("key"),
  set(text) {
    if (text) sessionStorage.setItem("key", text);
    else sessionStorage.removeItem("key");
    dispatchEvent(new Event("keychange"));
  },
};

/** A template tag that escapes what is put into a path. */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

export async function send(target, options) {
  const response = await fetch(`..${target}`, { ...options, credentials: "omit", redirect: "error" });
  if (response.ok) return response;
  const { message } = await response.json().catch(() => ({}));
  throw new Refusal(response.status, message ?? `The server answered ${response.status}.`);
}

async function sendWithKey(method, target, body) {
  try {
    return await send(target, { method, headers: { "X-API-KEY": key.get() }, body: body && JSON.stringify(body) });
  } catch (error) {
    if (error.status === 401) key.set(null);
    throw error;
  }
}

export async function call(method, target, body) {
  const response = await sendWithKey(method, target, body);
  return response.status === 204 ? null : response.json();
}

export const get = (target) => call("GET", target);

/** Gives null for a refusal with this status. */
export const unless = (status, reply) => reply.catch((error) => (error.status === status ? null : Promise.reject(error)));

/** One page of a list, and the token of the next. */
export async function page(target, query) {
  const given = Object.entries(query).filter(([, value]) => value);
  const response = await sendWithKey("GET", `${target}?${new URLSearchParams(given)}`);
  return { items: await response.json(), next: response.headers.get("x-next-token") };
}
