//! Whether a sandbox may sleep, and until when, from two samples of its guest's activity.

use std::time::Duration;

use aenv_guest_protocol::control::{Activity, Waits};

/// The share of one CPU that counts as idle. Servers that only poll stay under it.
const IDLE_SHARE: f64 = 0.01;
/// A sandbox is woken this long before its timer. That covers the sweep's interval and the restore.
const WAKE_LEAD: Duration = Duration::from_secs(5);
/// A shorter sleep costs more than it saves.
const MIN_SLEEP: Duration = Duration::from_secs(2);
/// A server's timer that is set anew for no longer than this, or than half of the idle time, is a poll.
const MAX_POLL: Duration = Duration::from_millis(1100);

#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    /// It may sleep for this long, or with `None` until its next call.
    Sleep(Option<Duration>),
    /// It stays awake, for this reason.
    Awake(String),
}

/// The samples are `time` apart. Without `can_advance_clock` the guest's clocks would stand still in its sleep.
pub(crate) fn judge(before: &Activity, after: &Activity, time: Duration, can_advance_clock: bool) -> Verdict {
    let awake = |reason: &str| Verdict::Awake(reason.into());
    if after.pid_sum != before.pid_sum {
        return awake("processes start or end");
    } else if after.cpu_time.abs_diff(before.cpu_time) > time.mul_f64(IDLE_SHARE) {
        return awake("its processes use over 1% of a CPU");
    }
    let (Some(before), Some(after)) = (&before.waits, &after.waits) else {
        return if after.is_working {
            awake("a process runs, or waits for a timer or a reply")
        } else {
            Verdict::Sleep(None)
        };
    };
    if let Some(work) = &after.work {
        return awake(&printable(work));
    } else if let Some((name, _)) =
        after.wakeups.iter().find(|(name, it)| before.wakeups.get(*name) != Some(it))
    {
        return awake(&format!("a process ({}) keeps waking up", printable(name)));
    }
    match next_timer(before, after, time) {
        None => Verdict::Sleep(None),
        Some(remaining) if can_advance_clock && remaining >= WAKE_LEAD + MIN_SLEEP => {
            Verdict::Sleep(Some(remaining - WAKE_LEAD))
        }
        Some(remaining) => awake(&format!("a timer expires in {} s", remaining.as_secs())),
    }
}

/// Only servers have woken between the samples, so a short timer that is new is one of their polls.
fn next_timer(before: &Waits, after: &Waits, time: Duration) -> Option<Duration> {
    let earlier: std::collections::HashSet<_> = before.timers.iter().map(|timer| timer.expiry).collect();
    let counted = after
        .timers
        .iter()
        .filter(|it| earlier.contains(&it.expiry) || it.remaining > MAX_POLL.max(time / 2));
    counted.map(|timer| timer.remaining).min()
}

/// The guest is hostile, and its words reach a terminal.
fn printable(text: &str) -> String {
    text.chars().filter(|letter| !letter.is_control()).take(200).collect()
}

#[cfg(test)]
mod tests {
    use aenv_guest_protocol::control::Timer;

    use super::*;

    const TIME: Duration = Duration::from_secs(10);

    /// Each timer is its expiry and the seconds that remain.
    fn waiting(timers: &[(u64, u64)]) -> Activity {
        let timers =
            timers.iter().map(|&(expiry, left)| Timer { expiry, remaining: Duration::from_secs(left) });
        Activity {
            waits: Some(Waits { timers: timers.collect(), ..Waits::default() }),
            ..Activity::default()
        }
    }

    #[test]
    fn any_sign_of_work_keeps_it_awake() {
        let computed = |millis| Activity { cpu_time: Duration::from_millis(millis), ..waiting(&[]) };
        let with = |waits| Activity { waits, is_working: true, ..Activity::default() };
        assert_eq!(judge(&waiting(&[]), &computed(100), TIME, true), Verdict::Sleep(None));
        for (after, reason) in [
            (computed(110), "CPU"),
            (Activity { pid_sum: 1, ..waiting(&[]) }, "start or end"),
            (with(None), "runs"),
            (with(Some(Waits { work: Some("a\u{1B}b".into()), ..Waits::default() })), "ab"),
            (with(Some(Waits { wakeups: [("loop".into(), 1)].into(), ..Waits::default() })), "(loop)"),
        ] {
            let verdict = judge(&waiting(&[]), &after, TIME, true);
            assert!(matches!(&verdict, Verdict::Awake(given) if given.contains(reason)), "{verdict:?}");
        }
    }

    #[test]
    fn it_sleeps_until_shortly_before_the_first_timer_that_is_no_poll() {
        let verdict = |timers, can_advance| judge(&waiting(&[(1, 99)]), &waiting(timers), TIME, can_advance);
        let until = |seconds| Verdict::Sleep(Some(Duration::from_secs(seconds) - WAKE_LEAD));
        assert_eq!(verdict(&[(2, 4)], true), Verdict::Sleep(None));
        assert_eq!(verdict(&[(2, 4), (3, 60), (1, 89)], true), until(60));
        assert_eq!(verdict(&[(1, 4), (3, 60)], true), Verdict::Awake("a timer expires in 4 s".into()));
        assert_eq!(verdict(&[(1, 89)], false), Verdict::Awake("a timer expires in 89 s".into()));
    }
}
