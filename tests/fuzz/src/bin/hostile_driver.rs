//! Runs [`bareverbs_fuzz::hostile_driver`].
#![cfg_attr(fuzzing, no_main)]

bareverbs_fuzz::target!(hostile_driver);
