//! Tells what the control path does, through `log` and `defmt`. With neither feature it is no code.
//!
//! Nothing is logged as an error, which is the one level that `defmt` keeps by default. So a program
//! that has not asked for the log has none of it.

macro_rules! emit {
    ($level:ident, $text:literal $(, $argument:expr)* $(,)?) => {{
        #[cfg(feature = "log")]
        ::log::$level!(target: "bareverbs", $text $(, $argument)*);
        #[cfg(feature = "defmt")]
        ::defmt::$level!($text $(, $argument)*);
        #[cfg(not(any(feature = "log", feature = "defmt")))]
        let _ = || { $(let _ = &$argument;)* };
    }};
}

/// Something that happens to a sound card: a refused command, or an event.
macro_rules! note {
    ($($message:tt)*) => { $crate::logging::emit!(info, $($message)*) };
}

/// Something that the card's owner should know of.
macro_rules! warning {
    ($($message:tt)*) => { $crate::logging::emit!(warn, $($message)*) };
}

/// Announces a step of bring-up, in words that follow "while".
macro_rules! step {
    ($text:literal) => {{
        #[cfg(feature = "log")]
        ::log::info!(target: "bareverbs::step", $text);
        #[cfg(feature = "defmt")]
        ::defmt::info!($text);
    }};
}

pub(crate) use {emit, note, step, warning};
