//! Makes sure that a queue pair's peers get no more rights than were asked for.
//!
//! Some drivers widen them and report success: `bnxt_re_modify_qp` in Linux 6.12 always adds remote
//! read and write. Their query tells the truth, so each narrowing is followed by one.

use bareverbs::backend::{QpObject, Transition};
use bareverbs::{Access, Error, QpAttributes, QpState, Result};

use super::objects::Qp;

impl Qp {
    /// Takes a step. If the driver widens its access, the step fails and is undone where it can be.
    pub(super) fn modify_with_checked_access(&self, step: &Transition<'_>) -> Result<()> {
        let Some(asked) = step.changes.access.filter(|asked| !asked.contains(Access::REMOTE))
        else {
            return self.send_modify(step);
        };
        let go = |from, to, changes: &QpAttributes| {
            self.send_modify(&Transition { from, to, changes, all: changes })
        };
        if matches!(step.from, QpState::Init | QpState::ReadyToSend) {
            // These states can change the access alone, so a refusal leaves all else as it was.
            go(step.from, step.from, &QpAttributes::new().access(asked))?;
            self.require_no_wider(asked)?;
            return self.send_modify(step);
        }
        self.send_modify(step)?;
        self.require_no_wider(asked).or_else(|refusal| {
            // There is no way back but to the reset state, and the peer must not keep the rights.
            let safe = if step.from == QpState::Reset { QpState::Reset } else { QpState::Error };
            go(step.to, safe, &QpAttributes::new()).and(Err(refusal))
        })
    }

    fn require_no_wider(&self, asked: Access) -> Result<()> {
        let kept = (self.query()?.1.access.unwrap_or_default() & Access::REMOTE) - asked;
        if kept.is_empty() { Ok(()) } else { Err(Error::access_not_limited(kept)) }
    }
}
