//! Runs [`bareverbs_fuzz::lying_card`].
#![cfg_attr(fuzzing, no_main)]

bareverbs_fuzz::target!(lying_card);
