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
    /// The card can interrupt through an INTx pin.
    pub has_pin: bool,
    /// Address handles may live in DMA memory, which the driver keeps for the next ones.
    pub stores_addresses: bool,
    /// A region can be closed under a window, which then allows nothing.
    pub closes_under_windows: bool,
    /// Where the run of 32 bytes starts that has all of a CQE's fields that a connection needs.
    pub cqe_fields: usize,
    /// All commands share one queue, and a trace has each whole as its mailbox.
    pub has_one_command_queue: bool,
    /// The name of the decoder for the WQE of an RDMA write.
    pub write_decoder: &'static str,
}

/// The length makes a family without a row an error.
const HABITS: [(Family, Habits); Family::ALL.len()] = [
    (Family::Mlx4, Habits { marks_resize: true, ..USUAL }),
    (Family::Mthca, Habits { stores_addresses: true, write_decoder: "rdma-wqe", ..USUAL }),
    (
        Family::BnxtRe,
        Habits {
            merges_sends: true,
            has_send_error_state: false,
            reports_established: false,
            marks_resize: true,
            has_pin: false,
            ..USUAL
        },
    ),
    (
        Family::Mlx5,
        Habits {
            marks_resize: true,
            has_pin: false,
            closes_under_windows: true,
            cqe_fields: 32,
            has_one_command_queue: true,
            ..USUAL
        },
    ),
    (Family::Rxe, Habits { most_retries: 6, has_pin: false, ..USUAL }),
];

const USUAL: Habits = Habits {
    merges_sends: false,
    has_send_error_state: true,
    reports_established: true,
    marks_resize: false,
    most_retries: 7,
    has_pin: true,
    stores_addresses: false,
    closes_under_windows: false,
    cqe_fields: 0,
    has_one_command_queue: false,
    write_decoder: "wqe",
};

impl Habits {
    pub fn of(device: &Device) -> Self {
        Self::of_family(device.info().family)
    }

    pub fn of_family(family: Family) -> Self {
        let row = HABITS.iter().find(|row| row.0 == family);
        row.expect("each family has one row").1
    }
}
