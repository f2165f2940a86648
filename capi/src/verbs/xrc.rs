//! XRC domains, and the QPs that receive in them.

use std::collections::HashMap;
use std::ffi::c_int;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use bareverbs::{Qpn, XrcDomain, XrcReceiver};

use super::queues::{Control, Receives, Sends};
use super::{Context, Qp};
use crate::abi::*;
use crate::call::{Fault, Result, errno, given, only, pointer, require};
use crate::card::{Card, Driver};
use crate::object::{Handle, Kind, Object, Slot};
use crate::process::{Mutex, lock};

/// A domain, and the file that stands for it: while that is open, no other has its number.
type Domain = (XrcDomain, Option<OwnedFd>);

/// The domains that files stand for, by the file's device and inode.
#[derive(Default)]
pub struct XrcFiles(Mutex<HashMap<(u64, u64), Weak<Domain>>>);

pub struct Xrcd {
    context: Arc<Object<Context>>,
    domain: Slot<Arc<Domain>>,
}

impl Kind for Xrcd {
    type C = ibv_xrcd;
    const NAME: &str = "XRC domain";

    fn close(this: &Object<Self>) -> Result<()> {
        this.domain.take();
        Ok(())
    }
}

impl Object<Xrcd> {
    pub fn domain(&self) -> Result<XrcDomain> {
        Ok(self.domain.get()?.0.clone())
    }

    pub fn publish(&self, receiver: XrcReceiver, qp_context: Opaque) -> Result<Arc<Object<Qp>>> {
        let c = ibv_qp { qp_context, qp_type: IBV_QPT_XRC_RECV, ..Default::default() };
        let parts = (Sends::None, Receives::None, Control::XrcReceiver(receiver));
        Object::<Qp>::publish(
            &self.context,
            parts,
            (c, ibv_qp_cap::default()),
            (0, false),
            vec![self],
        )
    }
}

/// Only the kernel shares a domain between processes, which have a card each otherwise.
fn of_file(card: &Card, file: BorrowedFd<'_>, flags: c_int) -> Result<Arc<Domain>> {
    let (status, files) = (rustix::fs::fstat(file)?, &mut *lock(&card.xrc_files.0));
    files.retain(|_, it| it.strong_count() != 0);
    match files.get(&(status.st_dev, status.st_ino)).and_then(Weak::upgrade) {
        Some(_) if flags & libc::O_EXCL != 0 => {
            Err(Fault::invalid("that file has an XRC domain already"))
        }
        Some(domain) => Ok(domain),
        None if flags & libc::O_CREAT == 0 && card.driver != Driver::Kernel => {
            Err(Fault::new(libc::EAGAIN, "that file has no XRC domain in this process"))
        }
        None => {
            let domain = match card.driver {
                Driver::Kernel => bareverbs_linux::shared_xrc_domain(&card.device, file)?,
                _ => card.device.create_xrc_domain()?,
            };
            let domain = Arc::new((domain, Some(file.try_clone_to_owned()?)));
            files.insert((status.st_dev, status.st_ino), Arc::downgrade(&domain));
            Ok(domain)
        }
    }
}

pub unsafe extern "C" fn open(
    context: Handle<Context>,
    settings: Option<&ibv_xrcd_init_attr>,
) -> Handle<Xrcd> {
    pointer("ibv_open_xrcd", || {
        const BOTH: u32 = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
        let (context, &ibv_xrcd_init_attr { comp_mask, fd, oflags }) =
            (context.get()?, given(settings)?);
        only(comp_mask, BOTH)?;
        require(comp_mask == BOTH, "an XRC domain needs `fd` and `oflags`")?;
        let domain = match fd {
            // SAFETY: the program keeps it open during the call.
            0.. => of_file(context.card, unsafe { BorrowedFd::borrow_raw(fd) }, oflags)?,
            _ => Arc::new((context.card.device.create_xrc_domain()?, None)),
        };
        let xrcd = Xrcd { context: context.share(), domain: Slot::new(domain) };
        Ok(Object::new(xrcd, &[context], |_| ibv_xrcd { context: context.handle() }).handle())
    })
}

pub extern "C" fn close(domain: Handle<Xrcd>) -> c_int {
    errno("ibv_close_xrcd", || domain.destroy())
}

pub extern "C" fn open_qp(_: Handle<Context>, settings: Option<&ibv_qp_open_attr>) -> Handle<Qp> {
    pointer("ibv_open_qp", || {
        const NEEDED: u32 = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
        let it = given(settings)?;
        only(it.comp_mask, NEEDED | IBV_QP_OPEN_ATTR_CONTEXT)?;
        require(
            it.comp_mask & NEEDED == NEEDED && it.qp_type == IBV_QPT_XRC_RECV,
            "only an XRC receiver can be opened, by its domain and number",
        )?;
        let (domain, has_context) = (it.xrcd.get()?, it.comp_mask & IBV_QP_OPEN_ATTR_CONTEXT != 0);
        let receiver = domain.domain()?.open_receiver(Qpn(it.qp_num))?;
        Ok(domain
            .publish(receiver, if has_context { it.qp_context } else { Opaque::default() })?
            .handle())
    })
}
