//! Starts the container's processes as runc does, and fails with the words that Docker's clients look for.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_guest_protocol::DEFAULT_PATH;
use aenv_guest_protocol::container::{Program, Spec};
use aenv_guest_protocol::environment::Variables;
use aenv_guest_protocol::process::Start;
use aenv_guest_protocol::redact;
use rustix::process::{Pid, PidfdFlags, Signal};
use rustix::thread::{CapabilitySet, CapabilitySets};
use tokio::task::JoinHandle;

use super::cgroup::Cgroup;
use super::confinement::SyscallFilter;
use super::init;
use super::mounts::Mounts;
use super::namespaces::Namespaces;
use super::networks::Link;
use crate::account::{Account, Accounts};
use crate::mount_namespace::MountNamespace;
use crate::os;
use crate::process::{
    Enforcer, Process, Reaper, ResultLog, Streams, attach_pipes, attach_terminal, become_account,
};

/// The entry point, from one start to its exit.
pub(crate) struct Run {
    pub(super) spec: Arc<Spec>,
    pub(super) process: Arc<Process>,
    pub(super) files: MountNamespace,
    /// A service has this until its run has ended.
    pub(super) link: Mutex<Option<Arc<Link>>>,
    pidfd: OwnedFd,
    reaper: Reaper,
}

/// Why a process did not start.
pub(super) struct Failure {
    pub(super) exit_code: u8,
    pub(super) message: String,
}

/// How a process is watched, besides by its caller.
#[derive(Default)]
pub(super) struct Watch<'a> {
    /// It is killed after this time.
    pub(super) time: Option<Duration>,
    /// Where its result goes, and under which ID.
    pub(super) result: Option<(&'a ResultLog, &'a str)>,
}

/// The task returns the exit code once the process and its output have ended.
pub(super) type Spawned = (Arc<Process>, JoinHandle<u8>);

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self { exit_code: 128, message: error.to_string() }
    }
}

impl Failure {
    fn of_process(exit_code: u8, cause: String) -> Self {
        Self { exit_code, message: format!("unable to start container process: {cause}: unknown") }
    }
}

impl Run {
    pub(super) fn start(
        spec: Arc<Spec>,
        mounts: &Mounts,
        link: Option<Arc<Link>>,
        reaper: Reaper,
        watch: Watch<'_>,
    ) -> Result<(Self, JoinHandle<u8>), Failure> {
        Cgroup::of(&spec.key).prepare(&spec)?;
        let mut program = spec.program.clone();
        if spec.has_init {
            program.argv.splice(..0, [init::NAME.into(), "--".into()]);
        }
        let namespaces = Namespaces::New(&spec, &mounts.of_runs, link.as_deref());
        let (process, exit) = spawn(&spec, &program, namespaces, &mounts.files, &reaper, watch)?;
        // Only this thread reaps, so the process still exists.
        let pid =
            Pid::from_raw(process.pid().cast_signed()).ok_or(io::Error::from(io::ErrorKind::NotFound))?;
        let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty()).map_err(io::Error::from)?;
        Ok((Self { spec, process, files: mounts.files.clone(), link: link.into(), pidfd, reaper }, exit))
    }

    /// Starts another process in the container.
    pub(super) fn exec(&self, program: &Program, watch: Watch<'_>) -> Result<Spawned, Failure> {
        let entry = &self.spec.program;
        let or_entrys = |own: &String, entrys: &String| if own.is_empty() { entrys } else { own }.clone();
        let program = Program {
            env: entry.env.clone().into_iter().chain(program.env.clone()).collect(),
            user: or_entrys(&program.user, &entry.user),
            working_dir: or_entrys(&program.working_dir, &entry.working_dir),
            ..program.clone()
        };
        spawn(&self.spec, &program, self.namespaces(), &self.files, &self.reaper, watch)
    }

    pub(super) fn secrets_of(&self, exec: &Program) -> Variables {
        secrets(&self.spec, exec)
    }

    /// Starts a command of E2B's in the container. `finish` adds the steps that must come last.
    pub(crate) fn spawn(
        &self,
        command: Command,
        finish: impl FnOnce(&mut Command) -> io::Result<()>,
    ) -> io::Result<Child> {
        spawn_within(&self.spec, &self.namespaces(), command, finish)
    }

    /// What such a command inherits.
    pub(crate) fn variables(&self) -> Variables {
        [("HOSTNAME".into(), self.spec.hostname.clone())]
            .into_iter()
            .chain(self.spec.program.env.clone())
            .collect()
    }

    fn namespaces(&self) -> Namespaces<'_> {
        Namespaces::Of { pid: self.process.pid(), pidfd: self.pidfd.as_fd() }
    }

    /// Says whether the entry point got the signal.
    pub(super) fn signal(&self, number: i32) -> bool {
        if number == Signal::KILL.as_raw() {
            self.process.stop_waiting_for_readers();
        }
        // SAFETY: the signal goes to another process, so it cannot disturb this one's libc.
        rustix::process::pidfd_send_signal(&self.pidfd, unsafe { Signal::from_raw_unchecked(number) }).is_ok()
    }
}

/// The variables whose values must not show in the result of `program`.
fn secrets(spec: &Spec, program: &Program) -> Variables {
    let mut all = Variables::new();
    redact::include(&mut all, spec.program.env.iter().chain(&program.env));
    all
}

fn spawn(
    spec: &Spec,
    program: &Program,
    namespaces: Namespaces<'_>,
    files: &MountNamespace,
    reaper: &Reaper,
    Watch { time, result }: Watch<'_>,
) -> Result<Spawned, Failure> {
    let (pid, streams) = launch(spec, program, namespaces, files)?;
    let exit = reaper.expect(pid);
    let (process, outputs) = Process::new(Start::default(), None, pid, streams, Enforcer::of_time(time));
    result.inspect(|(log, id)| log.begin(id, &process.transcript, secrets(spec, program)));
    let result = result.map(|(log, id)| (log.clone(), id.to_owned()));
    let process = Arc::new(process);
    let supervised = process.clone();
    let exit = tokio::spawn(async move {
        let ending = supervised.supervise(outputs, async { exit.await.unwrap_or_default() }).await;
        let exit_code = ending.exit.shell_status();
        result.inspect(|(log, id)| log.end(id, &ending));
        supervised.transcript.end(ending);
        exit_code
    });
    Ok((process, exit))
}

fn launch(
    spec: &Spec,
    program: &Program,
    namespaces: Namespaces<'_>,
    files: &MountNamespace,
) -> Result<(Pid, Streams), Failure> {
    let directory = Path::new("/").join(&program.working_dir);
    let is_init = spec.has_init && matches!(namespaces, Namespaces::New(..));
    let (account, env, file, command, streams) = files.enter(|| {
        let account = account(&program.user, &spec.groups)?;
        let env = variables(spec, program, &account);
        if !directory.is_dir() {
            let cause =
                format!("chdir to cwd ({directory:?}) set in config.json failed: no such file or directory");
            return Err(Failure::of_process(127, cause));
        }
        let name = program.argv.first().map_or("", |name| name);
        let file = if is_init { "/proc/self/exe".into() } else { look_up(name, &env["PATH"], &directory)? };
        let mut command = Command::new(&file);
        crate::init::expose_to_oom_killer(&mut command);
        let streams = match program.terminal {
            Some(size) => attach_terminal(&mut command, &account, size)?,
            None => attach_pipes(&mut command, &account, program.has_input)?,
        };
        Ok((account, env, file, command, streams))
    })?;
    let pid = Pid::from_child(&spawn_within(spec, &namespaces, command, |command| {
        become_account(command, &account, &directory, program.terminal.is_some())?;
        execute(command, &file, &program.argv, &env)
    })?);
    Ok((pid, streams))
}

/// The steps that are added to a command run in the child, in order.
fn spawn_within(
    spec: &Spec,
    namespaces: &Namespaces<'_>,
    mut command: Command,
    finish: impl FnOnce(&mut Command) -> io::Result<()>,
) -> io::Result<Child> {
    namespaces.enter_in_child(&mut command, &Cgroup::of(&spec.key))?;
    restrict(&mut command, spec);
    finish(&mut command)?;
    namespaces.spawn(command)
}

fn account(user: &str, more_groups: &[String]) -> Result<Account, Failure> {
    let accounts = Accounts::load();
    let missing = |what, name: &str, file| Failure {
        exit_code: 126,
        message: format!("unable to find {what} {name}: no matching entries in {file} file"),
    };
    let user = if user.is_empty() { "0" } else { user };
    let mut account = accounts.find(user).ok_or_else(|| match user.split_once(':') {
        Some((name, group)) if accounts.find(name).is_some() => missing("group", group, "group"),
        _ => missing("user", user.split(':').next().unwrap_or(user), "passwd"),
    })?;
    for group in more_groups {
        account.groups.push(accounts.group_number(group).ok_or_else(|| missing("group", group, "group"))?);
    }
    Ok(account)
}

fn variables(spec: &Spec, program: &Program, account: &Account) -> Variables {
    let home = account.home.to_string_lossy();
    let has_terminal = program.terminal.or(spec.program.terminal).is_some();
    let defaults = [("PATH", DEFAULT_PATH), ("HOSTNAME", &spec.hostname), ("HOME", &home)];
    let defaults = defaults.into_iter().chain(has_terminal.then_some(("TERM", "xterm")));
    defaults.map(|(name, value)| (name.into(), value.into())).chain(program.env.clone()).collect()
}

fn look_up(name: &str, search_path: &str, directory: &Path) -> Result<PathBuf, Failure> {
    let is_executable = |file: &std::fs::Metadata| !file.is_dir() && file.mode() & 0o111 != 0;
    let (exit_code, cause) = if name.contains('/') {
        match directory.join(name).metadata() {
            Ok(file) if is_executable(&file) => return Ok(name.into()),
            Ok(file) if file.is_dir() => (126, "is a directory".into()),
            Ok(_) => (126, "permission denied".into()),
            Err(_) => (127, format!("stat {name}: no such file or directory")),
        }
    } else {
        let mut candidates = search_path.split(':').map(|place| directory.join(place).join(name));
        match candidates.find(|path| path.metadata().is_ok_and(|file| is_executable(&file))) {
            Some(path) => return Ok(path),
            None => (127, "executable file not found in $PATH".into()),
        }
    };
    Err(Failure::of_process(exit_code, format!("exec: {name:?}: {cause}")))
}

fn restrict(command: &mut Command, spec: &Spec) {
    let rlimits = spec.limits.rlimits.clone();
    let dropped = CapabilitySet::from_bits_truncate(spec.dropped_capabilities) & known_capabilities();
    let denies_new_privileges = spec.denies_new_privileges;
    let filter =
        spec.service.as_ref().filter(|it| it.has_syscall_filter).map(|_| SyscallFilter::new(!dropped));
    let in_child = move || {
        for &(resource, soft, hard) in &rlimits {
            // SAFETY: the call only reads the limit.
            os::check(unsafe {
                libc::setrlimit(resource, &libc::rlimit { rlim_cur: soft, rlim_max: hard })
            })?;
        }
        // Root gets its capabilities from the bounding set at the next `exec`.
        dropped.iter().try_for_each(rustix::thread::remove_capability_from_bounding_set)?;
        if denies_new_privileges {
            rustix::thread::set_no_new_privs(true)?;
        }
        filter.iter().try_for_each(SyscallFilter::apply)
    };
    // SAFETY: the closure makes only system calls; it neither allocates nor locks.
    unsafe { command.pre_exec(in_child) };
}

fn known_capabilities() -> CapabilitySet {
    rustix::thread::capabilities(None)
        .map_or(CapabilitySet::empty(), |CapabilitySets { permitted, .. }| permitted)
}

/// libc's `execvp` would give a file that is no program to the shell. Under Docker that is an error of the process.
fn execute(command: &mut Command, file: &Path, argv: &[String], env: &Variables) -> io::Result<()> {
    let strings = |texts: Vec<String>| texts.into_iter().map(CString::new).collect::<Result<Vec<_>, _>>();
    let argv = strings(argv.into())?;
    let env = strings(env.iter().map(|(name, value)| format!("{name}={value}")).collect())?;
    let complaint = format!("exec {}: ", file.display());
    let file = CString::new(file.as_os_str().as_encoded_bytes())?;
    let pointers = [&argv, &env]
        .map(|list| Vec::from_iter(list.iter().map(|text| text.as_ptr().expose_provenance()).chain([0])));
    let in_child = move || {
        let _pointed_to = (&argv, &env);
        // SAFETY: both lists end in a null, and point to strings that this closure owns.
        unsafe { libc::execve(file.as_ptr(), pointers[0].as_ptr().cast(), pointers[1].as_ptr().cast()) };
        let cause = match io::Error::last_os_error().raw_os_error() {
            Some(libc::ENOEXEC) => "exec format error\n",
            Some(libc::ENOENT) => "no such file or directory\n",
            Some(libc::E2BIG) => "argument list too long\n",
            Some(libc::ETXTBSY) => "text file busy\n",
            _ => "permission denied\n",
        };
        let parts = [&*complaint, cause].map(|text| io::IoSlice::new(text.as_bytes()));
        let _ = rustix::io::writev(rustix::stdio::stderr(), &parts);
        // SAFETY: this ends the child without running any of the parent's exit handlers.
        unsafe { libc::_exit(255) }
    };
    // SAFETY: the closure makes only system calls; it neither allocates nor locks.
    unsafe { command.pre_exec(in_child) };
    Ok(())
}
