//! The kernel's interfaces as bytes. Nothing here makes a system call.
//!
//! Records keep the field names of the kernel's headers, so that a test can have a C compiler
//! compare every size and offset.

pub mod attributes;
pub mod cm;
pub mod framing;
pub mod netlink;
pub mod replies;
pub mod verbs;

/// Declares records: `Name = "c_name", size { fields }`. One with padding does not compile.
macro_rules! records {
    ($($name:ident = $c_name:literal, $size:literal { $($field:ident: $type:ty,)* })*) => {
        $(
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
            #[repr(C)]
            pub struct $name {
                $(pub $field: $type,)*
            }

            const _: () = assert!(size_of::<$name>() == $size);
        )*

        #[cfg(test)]
        pub const SHAPES: &[$crate::abi::Shape] = &[$($crate::abi::Shape {
            name: $c_name,
            size: $size,
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),*],
        }),*];
    };
}
pub(crate) use records;

/// A record's name in C, its size, and each field's name, offset and size.
#[cfg(test)]
#[derive(Debug)]
pub struct Shape {
    pub name: &'static str,
    pub size: usize,
    pub fields: &'static [(&'static str, usize, usize)],
}

#[cfg(test)]
mod tests {
    use std::fmt::Write;
    use std::process::Command;

    use super::*;

    #[test]
    #[ignore = "needs a C compiler and the kernel's headers"]
    fn every_record_has_the_layout_of_the_kernels_header() {
        let neutral = [
            ("rdma/ib_user_verbs.h", verbs::SHAPES),
            ("rdma/rdma_user_ioctl_cmds.h", framing::SHAPES),
            ("rdma/rdma_user_cm.h", cm::SHAPES),
            ("linux/rtnetlink.h", netlink::SHAPES),
        ];
        let mut source =
            String::from("#include <stddef.h>\n#include <rdma/ib_user_ioctl_verbs.h>\n");
        let families = crate::families::FAMILIES.iter().map(|row| row.records);
        for (header, shapes) in neutral.into_iter().chain(families) {
            writeln!(source, "#include <{header}>").unwrap();
            let mut require =
                |fact: String| writeln!(source, "_Static_assert({fact}, \"{fact}\");");
            for Shape { name, size, fields } in shapes {
                require(format!("sizeof(struct {name}) == {size}")).unwrap();
                for (field, offset, size) in *fields {
                    let field = field.trim_start_matches("r#");
                    require(format!("offsetof(struct {name}, {field}) == {offset}")).unwrap();
                    require(format!("sizeof(((struct {name} *)0)->{field}) == {size}")).unwrap();
                }
            }
        }
        for (set, numbers) in [("IB_USER_VERBS", verbs::NUMBERS), ("RDMA_USER_CM", cm::NUMBERS)] {
            for (name, number) in numbers {
                writeln!(source, "_Static_assert({set}_CMD_{name} == {number}, \"{name}\");")
                    .unwrap();
            }
        }
        let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
        std::fs::write(&file, source).unwrap();
        let output = Command::new("cc").arg("-fsyntax-only").arg(file.path()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
