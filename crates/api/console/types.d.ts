// The parts of the server's replies that the console reads. `/openapi.json` describes all of them.

type Child = import("preact").ComponentChildren;
type Counts = Record<string, number>;

/** What the address asks of a page. */
interface Route {
  view: string;
  item: string;
  query: Record<string, string>;
}

interface Size {
  cpuCount: number;
  memoryMB: number;
}

interface Sandbox extends Size {
  sandboxID: string;
  templateID: string;
  alias?: string;
  state: "running" | "paused" | "ended";
  startedAt: string;
  endAt: string;
  metadata: Record<string, string>;
  volumeMounts: { name: string; path: string }[];
  asleep?: boolean;
  secondsLeft?: number;
  reason?: string;
  detail?: string;
  lastSnapshotID?: string;
  nodeID?: string;
}

interface Usage {
  runningSeconds: number;
  cpuSeconds: number;
  memoryByteSeconds: number;
  peakMemoryBytes: number;
  diskReadBytes: number;
  diskWrittenBytes: number;
  networkSentBytes: number;
  networkReceivedBytes: number;
}

interface RecordedCommand {
  startedAt: string;
  argv: string[];
  argvTruncated: boolean;
  cwd: string | null;
  user: string | null;
  service: string | null;
  exitCode: number | null;
  status: string | null;
  timedOut: boolean;
  exceeded: string | null;
  seconds: number | null;
  cpuSeconds: number | null;
  peakMemoryBytes: number | null;
  output: string;
  outputBytes: number;
}

interface RecordedEvent {
  at: string;
  kind: string;
  message: string;
  subject?: string;
  count?: number;
}

interface SandboxRecord {
  state: Sandbox["state"];
  startedAt: string;
  reason: string | null;
  commands: RecordedCommand[];
  events: RecordedEvent[];
  usage: Usage;
  truncated: boolean;
}

interface FileChange {
  path: string;
  change: string;
  type: string;
}

interface Container {
  name: string;
  image: string | null;
  state: string;
  exitCode: number | null;
  sandboxID: string;
}

interface TreeNode {
  id: string;
  kind: string;
  parentID: string | null;
  names: string[];
  state: string | null;
  reason?: string;
  rolledBackTo: string | null;
}

interface Tree {
  nodes: TreeNode[];
  truncated: boolean;
}

interface JobSummary {
  value: string;
  sandboxes: number;
  states: Counts;
  reasons: Counts;
  usage: Usage;
  firstStartedAt: string;
  lastStartedAt: string;
}

interface Rollout {
  sandbox: Sandbox;
  usage: Usage;
}

interface Job extends JobSummary {
  slowest: Rollout[];
  failed: Rollout[];
}

interface Template extends Size {
  templateID: string;
  names: string[];
  kind: string;
  createdAt: string;
  durable: boolean;
  memoryBytes: number;
  diskBytes: number;
  laterBuild?: Build;
}

interface Build {
  id: string;
  names: string[];
  status: "waiting" | "building" | "ready" | "error";
  place: string | null;
  message: string | null;
  createdAt: string;
  lines: string[];
}

interface Minute {
  at: string;
  sandboxes?: number;
  promisedBytes?: number;
  usedBytes?: number;
  errors: number;
  operations: Record<string, { count: number; meanMs: number; maxMs: number } | undefined>;
  endings: Record<string, number | undefined>;
}

interface MinuteHistory {
  now: string;
  minutes: Minute[];
}

interface ClusterNode {
  nodeID: string;
  name: string;
  state: string;
  vms: number;
  freeBytes: number;
  version: string;
  platform: string;
}

interface Info {
  version: string;
  vmm: string;
  emulated: boolean;
  hardware: string;
}

interface StoreStatus {
  cachedBytes: number;
  fetchedBytes: number;
  unsealedBytes: number;
  stagedBytes: number;
  storedBytes: number | null;
  freeBytes: number;
  uploadsWaiting: number;
  uploadError: string | null;
}

interface Quota {
  project: string;
  quota: Record<string, number | null>;
  used: Counts;
}

interface Volume {
  volumeID: string;
  name: string;
  usedBytes: number;
  maxBytes: number;
}

interface Secret {
  secretID: string;
  name: string;
  currentVersion: number;
  updatedAt: string;
}

/** A message of a process's stream, in the agent's protocol. */
interface ProcessEvent {
  start?: { pid: number };
  data?: { pty?: string; stderr?: string };
  end?: object;
}

/** The last data that a poll has read, and why its latest attempt failed if it did. */
interface Poll<T> {
  data?: T;
  error?: string;
  readAt?: number;
}
