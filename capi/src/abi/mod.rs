//! The structures and numbers of rdma-core's headers. `cargo xtask programs` has a C compiler check each.

/// Declares C's structures. `as` gives a name in C that differs, and a field that starts with `_`
/// stands for some that we never touch.
macro_rules! records {
    ($($sort:ident $name:ident $(as $c:literal)? { $($field:ident $(as $member:literal)?: $type:ty),* $(,)? })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub $sort $name { $(pub $field: $type),* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: it has only numbers and raw pointers.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        /// Expressions in C, and the values that they must have.
        #[cfg(test)]
        pub(super) fn facts() -> Vec<(String, usize)> {
            let mut facts = Vec::new();
            $(
                let name = [$($c,)? concat!("struct ", stringify!($name))][0];
                facts.push((format!("sizeof({name})"), size_of::<$name>()));
                facts.push((format!("_Alignof({name})"), align_of::<$name>()));
                $(
                    let member = [$($member,)? stringify!($field)][0];
                    if !member.starts_with('_') {
                        facts.push((format!("offsetof({name}, {member})"), std::mem::offset_of!($name, $field)));
                        facts.push((format!("sizeof((({name} *)0)->{member})"), size_of::<$type>()));
                    }
                )*
            )*
            facts
        }
    };
}

mod cm;
mod numbers;
mod objects;
mod requests;
mod settings;

use std::mem::MaybeUninit;

pub use cm::*;
pub use numbers::*;
pub use objects::*;
pub use requests::*;
pub use settings::*;

/// Where a function leaves a result.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;
/// A pointer of the program's own, which we only give back.
pub type Opaque = *mut std::ffi::c_void;
/// An entry of a table of functions. Null means that we lack it.
pub type Function = *const ();

/// A GID, which C aligns as two 64-bit numbers.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ibv_gid([u64; 0], pub [u8; 16]);

impl From<bareverbs::Gid> for ibv_gid {
    fn from(gid: bareverbs::Gid) -> Self {
        Self([], gid.0)
    }
}

impl From<ibv_gid> for bareverbs::Gid {
    fn from(gid: ibv_gid) -> Self {
        Self(gid.1)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    #[ignore = "it needs a C compiler, and the headers of rdma-core 65 in CPATH"]
    fn every_layout_and_number_is_that_of_the_headers() {
        let all = [cm::facts, numbers::facts, objects::facts, requests::facts, settings::facts]
            .map(|it| it());
        let mut source = "#include <rdma/rdma_cma.h>\n#include <infiniband/ib.h>\n".to_owned();
        for (expression, value) in all.concat() {
            source += &format!("_Static_assert(({expression}) == {value}, \"ours is {value}\");\n");
        }
        let mut compiler = Command::new("cc");
        let mut compiler =
            compiler.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).spawn().unwrap();
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success());
        println!("{} facts agree", all.concat().len());
    }
}
