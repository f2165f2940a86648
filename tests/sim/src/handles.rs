//! The address handles, windows and regions that requests name, which are replaced under traffic.

use bareverbs::{Access, Exposed, Features, Pd, Result, Window, WindowKind};

use crate::faults::Wrecked;
use crate::memory::Memory;
use crate::queues::{Kind, Qp};
use crate::say;
use crate::world::{Link, World};

/// A window, and the region that binds put it over. No peer uses it: `lifetimes` does that.
pub struct Pane {
    pub window: Window,
    pub region: Exposed,
}

impl Pane {
    /// There is none on a card without windows, or for a transport that does not bind them here.
    pub fn new(pd: &Pd, kind: Kind) -> Result<Option<Self>> {
        let has_windows = pd.device().info().features.contains(Features::WINDOWS_TYPE_1);
        if !has_windows || !matches!(kind, Kind::Rc | Kind::Uc) {
            return Ok(None);
        }
        let window = pd.create_window(WindowKind::Type1)?;
        Ok(Some(Self { window, region: pd.expose(8, Access::BIND)? }))
    }
}

impl<L: Memory> World<'_, L> {
    /// Drops an end's address handle, window or region, whatever names it, and makes another.
    pub fn replace_handle(&mut self) -> Result<(), Wrecked> {
        let Some((link, side)) = self.some_end() else { return Ok(()) };
        say!(self, "link {link} end {side}: replace a handle");
        let (Link { ends, .. }, pd) = (&mut self.links[link], &self.nodes[side].pd);
        let [near, far] = ends.get_disjoint_mut([side, 1 - side]).unwrap();
        match (&mut near.pane, &near.qp, &far.qp) {
            (Some(pane), ..) if self.random.bool() => {
                let new =
                    self.weather.attempt(self.counts, || pd.create_window(WindowKind::Type1))?;
                self.weather.discard(std::mem::replace(&mut pane.window, new));
            }
            (Some(pane), ..) => {
                let new = self.weather.attempt(self.counts, || pd.expose(8, Access::BIND))?;
                self.weather.discard(std::mem::replace(&mut pane.region, new));
            }
            (_, Some(Qp::Ud(qp)), Some(peer)) => {
                // A port that has flapped stays down for as long as the fabric is held.
                let Ok(path) = peer.endpoint().and_then(|it| qp.path_to(&it)) else {
                    return Ok(());
                };
                let new = self.weather.attempt(self.counts, || pd.create_address(&path))?;
                self.weather.discard(near.address.replace(new));
            }
            _ => return Ok(()),
        }
        near.keeps_handles = true;
        Ok(())
    }
}
