// Every sandbox method of E2B's TypeScript SDK. tests/e2e/test_clients.py runs `node sdk.mts SCENARIO`.

import { deepEqual as same, fail, match, ok, rejects } from 'node:assert/strict'
import { once } from 'node:events'
import { readFileSync } from 'node:fs'
import { get } from 'node:http'
import { buffer, text } from 'node:stream/consumers'
import { setTimeout as sleep } from 'node:timers/promises'
import * as e2b from 'e2b'

const server = new URL(process.env.E2B_API_URL!)
const HOUR = 3_600_000

// Only the declarations tell a public method from a private one.
const declarations = readFileSync(new URL('index.d.mts', import.meta.resolve('e2b')), 'utf8')
const called = new Set<string>()

function methods(name: string): string[] {
  const pattern = new RegExp(`^declare (?:abstract )?class ${name}\\b([^\\n]*)\\{$(.*?)^}`, 'ms')
  const [, head, body] = declarations.match(pattern)!
  const parent = head.match(/^ extends (\w+)/)?.[1]
  const own = [...body.matchAll(/^ {2}(?!constructor)((?:static )?\w+)[(<]/gm)].map((found) => found[1])
  return [...own, ...(parent ? methods(parent) : [])]
}

function assertCalledAllOf(...names: string[]) {
  for (const name of names) {
    ok(methods(name).length, `found no methods of ${name}`)
    const missed = methods(name).filter((method) => !called.has(`${name} ${method}`))
    same(missed, [], `never called on ${name}: ${missed}`)
  }
}

/** Records calls on a value and on what they return. Calls that the SDK makes to itself do not count. */
function spy<T>(value: T): T
function spy(value: any) {
  if (value instanceof Promise) return value.then(spy)
  if (Array.isArray(value)) return value.map(spy)
  const owner = typeof value === 'function' ? `${value.name} static` : value?.constructor?.name
  if (!/^((Sandbox|Volume|Secret)( static)?|Filesystem|Commands|Pty|Git|\w+Handle|\w+Paginator)$/.test(owner)) return value
  return new Proxy(value, {
    get(subject, name: string) {
      if (typeof subject[name] !== 'function' || name === 'constructor') return spy(subject[name])
      return (...args: unknown[]) => {
        called.add(`${owner} ${name}`)
        return spy(subject[name](...args))
      }
    },
  })
}

const Sandbox = spy(e2b.Sandbox)

/** The limit only ends a hang. */
async function until<T>(condition: () => T | Promise<T>) {
  for (const deadline = Date.now() + 180_000; Date.now() < deadline; await sleep(100)) {
    const result = await condition()
    if (result) return result
  }
  fail(`never held: ${condition}`)
}

async function pages<T>(paginator: { hasNext: boolean; nextItems(): Promise<T[]> }, field: keyof T) {
  const found = []
  while (paginator.hasNext) found.push((await paginator.nextItems()).map((item) => item[field]))
  return found
}

const [DISK, MEMORY] = ['/disk', '/dev/shm/memory']

async function keptState(sandbox: e2b.Sandbox) {
  const kept = []
  for (const path of [DISK, MEMORY]) if (await sandbox.files.exists(path)) kept.push(path)
  return kept
}

const metadata = { owner: 'a&b=ü %' }

async function sandboxes() {
  const sandbox = await Sandbox.create('tools', { timeoutMs: 600_000, metadata, envs: { A: 'set' } })
  same((await sandbox.commands.run('echo $A $E2B_SANDBOX_ID')).stdout, `set ${sandbox.sandboxId}\n`)
  await sandbox.files.writeFiles([DISK, MEMORY].map((path) => ({ path, data: 'kept' })))
  await infoAndTimeouts(sandbox)
  await forksAndLists(sandbox)
  await snapshotsAndCreateOptions(sandbox)
  await metrics(sandbox)
  await networkRules(sandbox)
  await addresses(sandbox)
  await pauses(sandbox)
  same([await sandbox.kill(), await sandbox.kill(), await sandbox.isRunning()], [true, false, false])
  await rejects(sandbox.getInfo(), e2b.SandboxNotFoundError)
  assertCalledAllOf('Sandbox', 'SandboxPaginator', 'SnapshotPaginator')
}

async function infoAndTimeouts(sandbox: e2b.Sandbox) {
  const info = await sandbox.getInfo()
  same([info.name, info.state, info.metadata, info.cpuCount, info.memoryMB], ['tools', 'running', metadata, 1, 1024])
  same(await Sandbox.getInfo(sandbox.sandboxId), info)
  same(await Sandbox.getFullInfo(sandbox.sandboxId), info)
  ok(await sandbox.isRunning())

  const hoursLeft = async () => Math.round((+(await sandbox.getInfo()).endAt - Date.now()) / HOUR)
  await sandbox.setTimeout(48 * HOUR)
  same(await hoursLeft(), 48)
  await Sandbox.setTimeout(sandbox.sandboxId, HOUR)
  same(await hoursLeft(), 1)
  await sandbox.connect({ timeoutMs: 2 * HOUR })
  same(await hoursLeft(), 2)
}

async function forksAndLists(sandbox: e2b.Sandbox) {
  const forks = [...(await sandbox.fork()), ...(await Sandbox.fork(sandbox.sandboxId, { count: 1 }))]
  for (const fork of forks) {
    if (fork instanceof Error) throw fork
    same(await keptState(fork), [DISK, MEMORY])
  }
  const [first, second] = forks as e2b.Sandbox[]
  const ids = [sandbox, first, second].map((each) => each.sandboxId)

  const listed = (options: e2b.SandboxListOpts) => pages(Sandbox.list({ order: 'asc', ...options }), 'sandboxId')
  same(await listed({ limit: 2, query: { metadata } }), [ids.slice(0, 2), ids.slice(2)])
  same(await listed({ order: 'desc', query: { template: 'tools' } }), [ids.toReversed()])
  same(await listed({ query: { metadata: { owner: 'nobody' } } }), [[]])
  ok((await first.betaPause()) && (await Sandbox.betaPause(second.sandboxId)))
  same(await listed({ query: { state: ['paused'] } }), [ids.slice(1)])
  ok((await first.kill()) && (await Sandbox.kill(second.sandboxId)))
  same(await listed({}), [ids.slice(0, 1)])
}

async function snapshotsAndCreateOptions(sandbox: e2b.Sandbox) {
  const name = `of-${sandbox.sandboxId}`
  const whole = (await sandbox.createSnapshot({ name })).snapshotId
  const disk = (await Sandbox.createSnapshot(sandbox.sandboxId, { mode: 'filesystem' })).snapshotId
  same((await pages(sandbox.listSnapshots({ limit: 1 }), 'snapshotId')).sort(), [[whole], [disk]].sort())
  same(await pages(Sandbox.listSnapshots({ name }), 'snapshotId'), [[whole]])

  let copy = await Sandbox.create(disk, { idempotencyKey: name })
  same((await Sandbox.create(disk, { idempotencyKey: name })).sandboxId, copy.sandboxId)
  same(await keptState(copy), [DISK])
  await copy.kill()

  const lifecycle = { onTimeout: 'pause', autoResume: true } as const
  copy = await Sandbox.create(name, { lifecycle, network: { denyOut: [e2b.ALL_TRAFFIC], allowPublicTraffic: false } })
  const info = await copy.getInfo()
  same([info.lifecycle, info.network?.denyOut, info.network?.allowPublicTraffic], [lifecycle, [e2b.ALL_TRAFFIC], false])
  ok(copy.trafficAccessToken)
  await copy.setTimeout(1000)
  await until(async () => (await copy.getInfo()).state === 'paused')
  same(await keptState(copy), [DISK, MEMORY])
  await copy.kill()

  ok((await Sandbox.deleteSnapshot(whole)) && (await Sandbox.deleteSnapshot(disk)))
  same(await Sandbox.deleteSnapshot(disk), false)
  same(await pages(sandbox.listSnapshots(), 'snapshotId'), [[]])
}

async function metrics(sandbox: e2b.Sandbox) {
  const sample = (await sandbox.getMetrics()).at(-1)!
  ok(sample.cpuCount === 1 && sample.cpuUsedPct >= 0 && sample.cpuUsedPct <= 100)
  ok(0 < sample.memUsed && sample.memUsed < sample.memTotal)
  ok(0 < sample.diskUsed && sample.diskUsed < sample.diskTotal)
  const hours = (count: number) => new Date(+sample.timestamp + count * HOUR)
  ok((await Sandbox.getMetrics(sandbox.sandboxId, { start: hours(-1), end: hours(1) })).length)
  same(await sandbox.getMetrics({ start: hours(-2), end: hours(-1) }), [])
}

async function networkRules(sandbox: e2b.Sandbox) {
  async function current() {
    const { network } = await sandbox.getInfo()
    return { allowOut: network?.allowOut ?? [], denyOut: network?.denyOut ?? [] }
  }
  const rules = { allowOut: ['192.0.2.0/24', '*.example.com'], denyOut: [e2b.ALL_TRAFFIC] }
  await sandbox.updateNetwork(rules)
  same(await current(), rules)
  await Sandbox.updateNetwork(sandbox.sandboxId, {})
  same(await current(), { allowOut: [], denyOut: [] })
}

async function addresses(sandbox: e2b.Sandbox) {
  const [path, body] = ['/srv/a page', new FormData()]
  body.set('file', new Blob(['signed']))
  const url = await sandbox.uploadUrl(path, { user: 'app', useSignatureExpiration: 600 })
  same((await fetch(url, { method: 'POST', body })).status, 200)
  same((await sandbox.files.getInfo(path)).owner, 'app')
  same(await (await fetch(await sandbox.downloadUrl(path))).text(), 'signed')
  same((await fetch(await sandbox.downloadUrl(path, { useSignatureExpiration: -60 }))).status, 401)

  // It listens before it detaches.
  await sandbox.commands.run('httpd -p 8080 -h /srv >/dev/null 2>&1')
  const host = sandbox.getHost(8080)
  same(host, `8080-${sandbox.sandboxId}.localhost:${server.port}`)
  // `fetch` drops a Host header.
  const [response] = await once(get(new URL('/a page', server), { headers: { host } }), 'response')
  same(await text(response), 'signed')

  same(sandbox.getMcpUrl(), `https://${sandbox.getHost(50005)}/mcp`)
  await rejects(sandbox.getMcpToken(), e2b.FileNotFoundError)
}

async function pauses(sandbox: e2b.Sandbox) {
  same([await sandbox.pause(), await sandbox.pause(), await sandbox.isRunning()], [true, false, false])
  same(await keptState(await Sandbox.connect(sandbox.sandboxId)), [DISK, MEMORY])
  ok(await Sandbox.pause(sandbox.sandboxId, { mode: 'filesystem' }))
  same(await keptState(await sandbox.connect()), [DISK])
}

async function files() {
  const { files } = await Sandbox.create('tools')
  const content = Uint8Array.from({ length: 76_800 }, (_, index) => index)
  const paths = (entries: { path: string }[]) => entries.map((entry) => entry.path)

  same((await files.write('ü.txt', 'téxt', { user: 'app', metadata: { k: 'v' } })).path, '/srv/ü.txt')
  same(await files.read('ü.txt', { user: 'app', gzip: true }), 'téxt')
  same(await (await files.read('/srv/ü.txt', { format: 'blob' })).text(), 'téxt')
  const info = await files.getInfo('/srv/ü.txt')
  same([info.type, info.size, info.owner, info.metadata], ['file', 5, 'app', { k: 'v' }])

  const entries = [{ path: '/a/one', data: content.buffer }, { path: '/a/b/two', data: '' }]
  same(paths(await files.writeFiles(entries)), paths(entries))
  same(await files.read('/a/one', { format: 'bytes' }), content)
  await files.write('/a/one', new Blob([content.reverse()]).stream(), { gzip: true, useOctetStream: true })
  same(await buffer(await files.read('/a/one', { format: 'stream' })), Buffer.from(content))

  same([await files.makeDir('/a/c'), await files.makeDir('/a/c')], [true, false])
  same((await files.rename('/a/one', '/a/c/one')).path, '/a/c/one')
  same(paths(await files.list('/a', { depth: 2 })), ['/a/b', '/a/b/two', '/a/c', '/a/c/one'])
  await files.remove('/a/c')
  same([await files.exists('/a/b'), await files.exists('/a/c')], [true, false])
  await rejects(files.read('/a/c/one'), e2b.FileNotFoundError)

  const events: e2b.FilesystemEvent[] = []
  const event = (type: string, name: string) => events.find((each) => each.type === type && each.name === name)
  const exit = Promise.withResolvers()
  const options = { recursive: true, includeEntry: true, onExit: exit.resolve }
  const watch = await files.watchDir('/a', (each) => void events.push(each), options)
  await files.write('/a/b/two', '2')
  same((await until(() => event('write', 'b/two'))).entry?.path, '/a/b/two')
  await files.rename('/a/b/two', '/a/three')
  await files.remove('/a/three')
  await until(() => event('remove', 'three'))
  ok(event('rename', 'b/two') && event('create', 'three'))
  await watch.stop()
  await exit.promise
  assertCalledAllOf('Filesystem', 'WatchHandle')
}

async function streamInput(stream: e2b.CommandInputHandle, ...chunks: string[]) {
  for (const chunk of chunks) await stream.send(chunk)
  await stream.close()
}

async function commands() {
  const { commands, pty } = await Sandbox.create('tools')

  let [out, err] = ['', '']
  const failing = commands.run('echo $USER $PWD; echo $A >&2; exit 3', {
    user: 'app',
    cwd: '/tmp',
    envs: { A: 'é' },
    onStdout: (data) => void (out += data),
    onStderr: (data) => void (err += data),
  })
  await rejects(failing, { name: 'CommandExitError', exitCode: 3 })
  same([out, err], ['app /tmp\n', 'é\n'])

  let cat = await commands.run('cat', { background: true, stdin: true })
  same((await commands.list()).map((each) => [each.pid, each.args.at(-1)]), [[cat.pid, 'cat']])
  await cat.disconnect()
  cat = await commands.connect(cat.pid)
  await cat.sendStdin('1')
  await commands.sendStdin(cat.pid, Buffer.from('2'))
  await streamInput(commands.streamInput(cat.pid), '3', '4')
  await cat.closeStdin()
  same((await cat.wait()).stdout, '1234')

  cat = await commands.run('cat', { background: true, stdin: true })
  await commands.closeStdin(cat.pid)
  same((await cat.wait()).exitCode, 0)

  const killed = { exitCode: 137, error: 'signal: killed' }
  for (const byHandle of [true, false]) {
    const sleeper = await commands.run('sleep 1000', { background: true })
    const kill = () => (byHandle ? sleeper.kill() : commands.kill(sleeper.pid))
    ok(await kill())
    await rejects(sleeper.wait(), killed)
    same(await kill(), false)
  }

  let screen = ''
  const onData = (data: Uint8Array) => void (screen += Buffer.from(data))
  let terminal = await pty.create({ rows: 10, cols: 40, envs: { A: 'set' }, onData })
  await terminal.disconnect()
  terminal = await pty.connect(terminal.pid, { onData })
  await pty.resize(terminal.pid, { rows: 20, cols: 50 })
  await pty.sendInput(terminal.pid, Buffer.from('echo $A $(stty size)'))
  await streamInput(pty.streamInput(terminal.pid), '; ex', 'it\n')
  same((await terminal.wait()).exitCode, 0)
  match(screen, /set 20 50/)

  terminal = await pty.create({ rows: 10, cols: 40, onData })
  ok(await pty.kill(terminal.pid))
  await rejects(terminal.wait(), killed)
  same(await commands.list(), [])
  assertCalledAllOf('Commands', 'Pty', 'CommandHandle', 'CommandInputHandle')
}

/** Effects are read from files where they can be, since every run of git is slow. */
async function git() {
  const { git, files } = await Sandbox.create()
  const [origin, ours, theirs] = ['/tmp/origin', '/tmp/ours', '/tmp/theirs']
  // Login scripts and git's housekeeping would start more processes than the work itself.
  for (const path of ['/etc/profile', '.profile']) await files.remove(path)
  await files.write('.gitconfig', '[maintenance]\nauto = false\n[receive]\nautogc = false\n')

  await git.configureUser('Ada', 'ada@example.com')
  await git.setConfig('init.defaultBranch', 'trunk')
  same(await git.getConfig('user.name'), 'Ada')
  await git.dangerouslyAuthenticate({ username: 'ada', password: 'word', host: 'example.com' })
  same(await files.read('.git-credentials'), 'https://ada:word@example.com\n')

  await git.init(origin, { bare: true })
  await git.clone(origin, { path: theirs })
  await git.init(ours)
  await git.remoteAdd(ours, 'origin', origin)
  same(await git.remoteGet(ours, 'origin'), origin)
  await files.write(`${ours}/file`, 'committed')
  await git.add(ours)
  await git.commit(ours, 'First')
  await git.push(ours, { remote: 'origin', branch: 'trunk' })
  await git.pull(theirs, { remote: 'origin', branch: 'trunk' })
  same(await files.read(`${theirs}/file`), 'committed')

  await files.write(`${ours}/file`, 'edited')
  const status = await git.status(ours)
  same([status.upstream, status.fileStatus.map((file) => file.name)], ['origin/trunk', ['file']])
  await git.restore(ours, { paths: ['file'] })
  same(await files.read(`${ours}/file`), 'committed')
  await files.remove(`${ours}/file`)
  await git.reset(ours, { mode: 'hard' })
  ok(await files.exists(`${ours}/file`))

  await git.createBranch(ours, 'topic')
  await git.checkoutBranch(ours, 'trunk')
  same(await git.branches(ours), { branches: ['topic', 'trunk'], currentBranch: 'trunk' })
  await git.deleteBranch(ours, 'topic')
  same(await files.exists(`${ours}/.git/refs/heads/topic`), false)
  assertCalledAllOf('Git')
}

async function volumes() {
  const Volume = spy(e2b.Volume)
  const volume = await Volume.create('shared')
  same([(await Volume.getInfo(volume.volumeId)).name, (await Volume.list()).map((it) => it.name)], ['shared', ['shared']])
  same((await volume.makeDir('/a/b', { force: true, mode: 0o777 })).type, e2b.VolumeFileType.DIRECTORY)
  same((await volume.writeFile('/a/given', 'téxt')).size, 5)
  same((await volume.updateMetadata('/a/given', { mode: 0o644 })).mode, 0o644)

  const sandbox = await Sandbox.create('tools', { volumeMounts: { '/data': volume }, timeoutMs: HOUR })
  await sandbox.commands.run('cp /data/a/given /data/a/b/copy')
  const other = await Volume.connect(volume.volumeId)
  same(await other.readFile('/a/b/copy'), 'téxt')
  same((await other.list('/a', { depth: 2 })).map((it) => it.path), ['/a/b', '/a/b/copy', '/a/given'])
  ok((await other.getInfo('/a/b/copy')).mtime > new Date(Date.now() - HOUR))
  await other.remove('/a')
  same([await other.exists('/a'), await Volume.destroy(volume.volumeId)], [false, true])
  assertCalledAllOf('Volume')
}

async function secrets() {
  const Secret = spy(e2b.Secret)
  const { secretId } = await Secret.create('Name', 'value', { metadata: { a: 'b' } })
  same([(await Secret.update('name', 'other')).version, (await Secret.getInfo(secretId)).metadata], [2, { a: 'b' }])
  same(await pages(Secret.list(), 'name'), [['name']])

  const rules = { 'api.test': [{ transform: { headers: { Key: Secret.fill('name') } } }] }
  const network = { rules, dnsServers: [], egressProxy: { address: '203.0.113.9:1080' }, allowOut: ['api.test:443'] }
  const sandbox = await Sandbox.create('tools', { network: { httpsPorts: [8443] }, timeoutMs: HOUR })
  await sandbox.updateNetwork(network)
  const shown = (await sandbox.getInfo()).network!
  same([shown.rules, shown.dnsServers, shown.egressProxy?.address, shown.httpsPorts], [rules, [], '203.0.113.9:1080', [8443]])
  same([await Secret.destroy('name'), await Secret.exists('name')], [true, false])

  const tokens = { t: Secret.iamToken({ audience: 'example.com', tokenType: 'JWT-SVID' }) }
  await rejects(Sandbox.create({ iam: { tokens } }), /400: aenv does not support/)
  assertCalledAllOf('Secret')
}

const scenarios: Record<string, () => Promise<void>> = { sandboxes, files, commands, git, volumes, secrets }
await scenarios[process.argv[2]]()
