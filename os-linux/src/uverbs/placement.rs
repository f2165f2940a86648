//! Which addresses the kernel's drivers can give to a region, other than the CPU's.

use bareverbs::backend::{LARGEST_PAGE, MrSpec, Placement};

use super::Quirks;
use crate::sys;

/// The size of an entry in the CPU's page tables. A huge page stands for one page of them.
const PAGE_TABLE_ENTRY: usize = 8;

/// `ib_uverbs_reg_mr` insists on the CPU's offset in a page, and `ib_umem_find_best_pgsz` uses huge
/// pages only if the offset in those is kept too.
pub fn of(quirks: Quirks, spec: &MrSpec) -> Placement {
    let small = sys::page_size();
    let page = match quirks.chooses_pages_by_cpu_address {
        true => LARGEST_PAGE,
        false => {
            spec.len.clamp(small, small * (small / PAGE_TABLE_ENTRY)).next_power_of_two() as u64
        }
    };
    Placement { like: spec.start.addr().get() as u64, page }
}
