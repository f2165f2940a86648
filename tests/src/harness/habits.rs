//! What cards may do differently, and no feature flag tells.

use bareverbs::{Device, Family};

/// The habits of one family. Tests ask for these, and never for the family.
#[derive(Clone, Copy, Debug)]
pub struct Habits {
    /// Sends that finish together share one entry of the completion ring.
    pub merges_sends: bool,
    /// A datagram that fails stops only its send queue, and not the whole queue pair.
    pub has_send_error_state: bool,
    /// The first packet at a queue pair that only receives raises an event.
    pub reports_established: bool,
    /// A resize is over only when the card has written a last entry into the old ring.
    pub marks_resize: bool,
    /// How often it sends again after a timeout, when it is asked for 7 times.
    pub most_retries: u8,
}

impl Habits {
    pub fn of(device: &Device) -> Self {
        let usual = Self {
            merges_sends: false,
            has_send_error_state: true,
            reports_established: true,
            marks_resize: false,
            most_retries: 7,
        };
        match device.info().family {
            Family::Mlx4 => Self { marks_resize: true, ..usual },
            Family::BnxtRe => Self {
                merges_sends: true,
                has_send_error_state: false,
                reports_established: false,
                marks_resize: true,
                ..usual
            },
            Family::Rxe => Self { most_retries: 6, ..usual },
            _ => usual,
        }
    }
}
