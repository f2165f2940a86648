//! defmt on the first serial port.

use defmt::Encoder;
use spin::mutex::SpinMutex;
use uart_16550::backend::PioBackend;
use uart_16550::{Config, Uart16550};

const COM1: u16 = 0x3f8;

static PORT: SpinMutex<Option<(Uart16550<PioBackend>, Encoder)>> = SpinMutex::new(None);

pub fn start() {
    // SAFETY: nothing else uses the port.
    let port = unsafe { Uart16550::new_port(COM1) }.ok();
    *PORT.lock() = port.and_then(|mut port| {
        port.init(Config::default()).ok()?;
        Some((port, Encoder::new()))
    });
}

fn encode(step: impl FnOnce(&mut Encoder, &mut dyn FnMut(&[u8]))) {
    if let Some((port, encoder)) = &mut *PORT.lock() {
        step(encoder, &mut |bytes| port.send_bytes_exact(bytes));
    }
}

#[defmt::global_logger]
struct Logger;

// SAFETY: there is one CPU, and no interrupt handler logs.
unsafe impl defmt::Logger for Logger {
    fn acquire() {
        encode(|encoder, send| encoder.start_frame(send));
    }

    unsafe fn write(bytes: &[u8]) {
        encode(|encoder, send| encoder.write(bytes, send));
    }

    unsafe fn release() {
        encode(|encoder, send| encoder.end_frame(send));
    }

    unsafe fn flush() {}
}
