//! Where Linux's own drivers are known to depart from InfiniBand's rules.
//!
//! A check is run whatever the kernel's version. Only if it fails just as its row says is that put
//! down to the kernel, so a kernel that has been mended passes, and any other failure is one.
//! The exception is a check that would harm the kernel.

use std::time::Duration;

use bareverbs::{Device, Family};

/// How long such a check waits, since what it waits for may never come.
pub const BRIEF_PATIENCE: Duration = Duration::from_secs(3);

/// One way in which a family's kernel driver fails some checks.
pub struct Departure {
    family: Family,
    /// Words in the names of those checks.
    checks: &'static [&'static str],
    /// Words in the text of the failure.
    symptom: &'static str,
    pub reason: &'static str,
}

/// The symptom of a check that must not be run.
const HARM: &str = "harms the kernel";
const NO_COMPLETION: &str = "gave up waiting for a completion";
const NO_EVENT: &str = "gave up waiting for an event";

const DEPARTURES: &[Departure] = &[
    Departure {
        family: Family::Mlx4,
        checks: &["a_timestamp_lies_between"],
        symptom: "lets no program read the card's clock",
        reason: "Linux's mlx4 driver hides the clock of most cards",
    },
    Departure {
        family: Family::Mlx5,
        checks: &["the_key_of_a_closed_region"],
        symptom: "left: (0, Success)",
        reason: "Linux's mlx5 driver gives a closed region's key to the next region",
    },
    Departure {
        family: Family::Rxe,
        checks: &["a_bad_local_key"],
        symptom: "left: (0, Flushed)",
        reason: "Soft-RoCE reports a request with a bad local key as flushed",
    },
    Departure {
        family: Family::Rxe,
        checks: &["a_bad_local_key"],
        symptom: "left: (0, LocalOperation)",
        reason: "Soft-RoCE does not say that a request's local key was bad",
    },
    Departure {
        family: Family::Rxe,
        checks: &["says_that_it_takes_no_more"],
        symptom: NO_EVENT,
        reason: "Soft-RoCE raises no event when a failed queue pair has taken its last receive",
    },
    Departure {
        family: Family::Rxe,
        checks: &["longer_than_its_receive", "a_buffer_with_no_room", "may_not_be_written"],
        symptom: "LocalOperation)\n right",
        reason: "Soft-RoCE does not say why a receive could not take its message",
    },
    Departure {
        family: Family::Rxe,
        checks: &["posted_after_an_error"],
        symptom: NO_COMPLETION,
        reason: "Soft-RoCE does not flush what is posted after an error",
    },
    Departure {
        family: Family::Rxe,
        checks: &["posted_to_a_failed_qp"],
        symptom: "the future has not been woken",
        reason: "Soft-RoCE does not flush what is posted after an error",
    },
    Departure {
        family: Family::Rxe,
        checks: &["a_failure_wakes"],
        symptom: "gave up waiting for a completion event",
        reason: "Soft-RoCE does not count a failure as solicited",
    },
    Departure {
        family: Family::Rxe,
        checks: &["a_key_of_another_domain"],
        symptom: NO_EVENT,
        reason: "Soft-RoCE raises no event for a peer's access violation",
    },
    Departure {
        family: Family::Rxe,
        checks: &["a_drained_send_queue"],
        symptom: "MODIFY_QP",
        reason: "Soft-RoCE does not restart a drained send queue whose attributes have changed",
    },
    // `bnxt_qplib_process_qp_event` takes the card's event for a command's response, and copies it
    // to where an earlier command had its own: on the kernel stack of some thread.
    Departure {
        family: Family::BnxtRe,
        checks: &["an_overrun_raises"],
        symptom: HARM,
        reason: "not tried, because a completion queue's overrun can crash Linux's bnxt_re driver",
    },
];

impl Departure {
    /// Those that the check of that name may meet on `devices`.
    pub fn of(check: &str, devices: [&Device; 2]) -> Vec<&'static Self> {
        // Only a device that the kernel drives has a descriptor.
        let drives = |family| {
            devices.iter().any(|it| it.info().family == family && it.descriptor().is_some())
        };
        let applies = |row: &&Self| row.checks.iter().any(|words| check.contains(words));
        DEPARTURES.iter().filter(applies).filter(|row| drives(row.family)).collect()
    }

    pub fn is_harmful(&self) -> bool {
        self.symptom == HARM
    }

    /// Whether the check fails by waiting in vain.
    pub fn is_silence(&self) -> bool {
        self.symptom.starts_with("gave up waiting")
    }

    pub fn explains(&self, failure: &str) -> bool {
        failure.contains(self.symptom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Check;

    #[test]
    fn each_row_names_checks_that_exist() {
        let checks = Check::all();
        for words in DEPARTURES.iter().flat_map(|row| row.checks) {
            assert!(checks.iter().any(|check| check.name().contains(words)), "{words}");
        }
    }
}
