use bareverbs::*;

fn coerce(memory: &Exposed) -> &[u8] {
    memory
}

fn index(memory: &Exposed) -> u8 {
    memory[0]
}

fn reach_the_region(memory: &Exposed) -> &raw::Mr {
    &memory.region
}

fn main() {}
