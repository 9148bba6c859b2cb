//! What `--start-cmd`, `--ready-cmd` and `--probe` do to a plan.

use aenv_build_plan::{Launch, Plan, login_shell};
use aenv_types::{Ready, Start};

use crate::cli::Startup;

pub(crate) fn apply_startup(startup: Startup, Plan { launch, defaults, .. }: &mut Plan) {
    let ready: Vec<_> = startup.probe.into_iter().chain(startup.ready_cmd.map(Ready::Command)).collect();
    let (argv, working_dir) = match startup.start_cmd.as_deref().map(str::trim) {
        None if ready.is_empty() => return,
        // Docker starts it in the root, not at home.
        None => (
            [&defaults.entrypoint[..], &defaults.cmd].concat(),
            defaults.working_dir.clone().or(Some("/".into())),
        ),
        Some("") => (Vec::new(), None),
        Some(command) => (login_shell(command), None),
    };
    *launch = match argv.is_empty() && ready.is_empty() {
        true => Launch::Nothing,
        false => Launch::Start(Start { argv, working_dir, ready, ..Start::default() }),
    };
}
