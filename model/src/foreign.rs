//! Running a user's code in the middle of a step.
//!
//! Any driver on the fabric may be the one that steps it, halfway through a doorbell or a command.
//! A [`Platform`](bareverbs::hal::Platform) must not unwind there, so a panic ends the process.

use crate::{Bus, BusError};

/// No panic unwinds out of a function with C's calling convention.
pub(crate) extern "C" fn run<T>(code: impl FnOnce() -> T) -> T {
    code()
}

/// A user's bus.
pub(crate) struct Foreign<B>(pub B);

impl<B: Bus> Bus for Foreign<B> {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), BusError> {
        run(|| self.0.read(address, into))
    }

    fn write(&mut self, address: u64, from: &[u8]) -> Result<(), BusError> {
        run(|| self.0.write(address, from))
    }

    fn set_intx(&mut self, asserted: bool) {
        run(|| self.0.set_intx(asserted));
    }

    fn send_msix(&mut self, vector: u16) {
        run(|| self.0.send_msix(vector));
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::env;
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    use crate::{Fabric, Model};

    /// Unwinding would leave a half-dropped queue pair where its poller still finds it.
    #[test]
    fn a_tap_that_panics_ends_the_process() {
        const CHILD: &str = "BAREVERBS_PANIC_IN_TAP";
        const ABORTED: i32 = 6;
        if env::var_os(CHILD).is_some() {
            let fabric = Fabric::new();
            fabric.set_tap(|_| panic!());
            return fabric.add(Model::BnxtRe).unwrap().send_packet(1, &[0xff; 60]).unwrap();
        }
        let mut child = Command::new(env::current_exe().unwrap());
        child.arg("a_tap_that_panics").env(CHILD, "");
        assert_eq!(
            child.current_dir(env::temp_dir()).output().unwrap().status.signal(),
            Some(ABORTED)
        );
    }
}
