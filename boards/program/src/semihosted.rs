//! The log, the command line and the exit of a board under a debugger or QEMU.

use core::panic::PanicInfo;

use defmt_semihosting as _;
use semihosting::experimental::env;
use semihosting::process;

use crate::Board;

/// Calls `with` on the last word of the command line, after the program's name.
pub fn with_argument<T>(with: impl FnOnce(&str) -> T) -> T {
    let arguments = env::args::<256>().expect("the command line has at most 255 bytes");
    with((&arguments).skip(1).last().unwrap_or(Ok("")).expect("the command line is UTF-8"))
}

/// [Runs](crate::run) the program, and ends the machine with status 0 only if it passed.
///
/// # Safety
///
/// As for [`run`](crate::run).
pub unsafe fn run<B: Board>(command_line: &str) -> ! {
    // SAFETY: the caller's duty is the same.
    process::exit(if unsafe { crate::run::<B>(command_line) } { 0 } else { 1 })
}

#[panic_handler]
fn panic(panic: &PanicInfo<'_>) -> ! {
    crate::log_panic(panic);
    process::exit(1)
}
