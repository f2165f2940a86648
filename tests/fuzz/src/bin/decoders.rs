//! Runs [`bareverbs_fuzz::decoders`].
#![cfg_attr(fuzzing, no_main)]

bareverbs_fuzz::target!(decoders);
