//! Runs [`bareverbs_fuzz::cm_packets`].
#![cfg_attr(fuzzing, no_main)]

bareverbs_fuzz::target!(cm_packets);
