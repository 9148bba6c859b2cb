//! The timers that the task's processes have set, from the kernel's own list.

use std::time::Duration;

use aenv_guest_protocol::control::Timer;

use crate::os::read_text;

/// What the kernel calls when a process's timer expires: for any wait with a timeout, `alarm`, a POSIX timer, a
/// timerfd, a timer on an alarm clock, and io_uring's two kinds.
const OF_PROCESSES: [&str; 7] = [
    "hrtimer_wakeup",
    "it_real_fn",
    "posix_timer_fn",
    "timerfd_tmrproc",
    "alarmtimer_fired",
    "io_timeout_fn",
    "io_cqring_timer_wakeup",
];
/// A later timer stands for "never", as in `sleep infinity`.
const MAX_REMAINING: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
const MAX_TIMERS: usize = 4096;

/// Lists the earliest first. The list does not say whose a timer is, so this must run on the agent's main thread,
/// whose own timer is not set while it runs.
pub(crate) fn timers() -> Vec<Timer> {
    parse(&read_text("/proc/timer_list"))
}

/// A timer takes two lines: `#0: <ADDRESS>, FUNCTION, S:01` and `# expires at A-B nsecs [in C to D nsecs]`.
fn parse(list: &str) -> Vec<Timer> {
    let timer = |(first, second): (&str, &str)| {
        first.split(", ").nth(1).filter(|function| OF_PROCESSES.contains(function))?;
        let (expiry, rest) = second.strip_prefix(" # expires at ")?.split_once('-')?;
        let remaining: i64 = rest.split_once("[in ")?.1.split(' ').next()?.parse().ok()?;
        let remaining = Duration::from_nanos(remaining.try_into().unwrap_or(0));
        (remaining < MAX_REMAINING).then_some(Timer { expiry: expiry.parse().ok()?, remaining })
    };
    let mut timers: Vec<_> = list.lines().zip(list.lines().skip(1)).filter_map(timer).collect();
    timers.sort_by_key(|timer| timer.remaining);
    timers.truncate(MAX_TIMERS);
    timers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_timers_of_processes_that_will_expire_count() {
        let entry = |function, remaining: i64| {
            format!(" #0: <00ab>, {function}, S:01\n # expires at 77-78 nsecs [in {remaining} to 0 nsecs]\n")
        };
        let list = [
            entry("tick_nohz_handler", 1),
            entry("timerfd_tmrproc", 9),
            entry("hrtimer_wakeup", i64::MAX),
            entry("hrtimer_wakeup", -4),
        ];
        let found: Vec<_> =
            parse(&list.concat()).iter().map(|it| (it.expiry, it.remaining.as_nanos())).collect();
        assert_eq!(found, [(77, 0), (77, 9)]);
    }
}
