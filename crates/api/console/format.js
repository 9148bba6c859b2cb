// Numbers, times and commands as text.

/** @param {number} value */
export const number = (value) => value.toLocaleString();

/** @param {number} count @param {string} one @param {string} [several] */
export const counted = (count, one, several = `${one}s`) => `${number(count)} ${count === 1 ? one : several}`;

/** @param {number} count */
export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  return `${+(count / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${+seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return `${number(+(seconds / 3600).toFixed(1))} h`;
}

/** Memory over time. @param {number} byteSeconds */
export const gibHours = (byteSeconds) => `${(byteSeconds / 2 ** 30 / 3600).toLocaleString(undefined, { maximumSignificantDigits: 3 })} GiB h`;

/** @param {string | number} moment */
export const time = (moment) => new Date(moment).toLocaleString(undefined, { dateStyle: "short", timeStyle: "medium" });

/** @param {string} moment */
export const secondsUntil = (moment) => Math.max(0, (Date.parse(moment) - Date.now()) / 1000);

/** @param {Size} it */
export const size = (it) => `${it.cpuCount} vCPU, ${bytes(it.memoryMB * 2 ** 20)}`;

/** E2B's SDKs wrap every command in a login shell, which is left out here. @param {string[]} argv */
export function commandLine(argv) {
  if (argv.length === 4 && argv.slice(0, 3).join(" ") === "/bin/bash -l -c") return argv[3];
  return argv.map((word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`)).join(" ");
}
