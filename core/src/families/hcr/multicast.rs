//! The multicast table: a hash table in the card, whose second half holds the chains.

use super::commands::Commands;
use super::layout::{MulticastEntry, MulticastMember, Opcode};
use crate::backend::Allocator;
use crate::driver::numbers::Numbers;
use crate::{Error, Gid, Limits, Qpn, Result};

/// Where a search for a group ended. The entry itself is the command's last answer, and is staged.
struct Found {
    index: u32,
    /// The entry before it in its chain.
    previous: Option<u32>,
    head: MulticastEntry,
}

/// How an entry shows which of its places hold members. They come first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Members {
    /// Its head counts them.
    Counted,
    /// Each is marked as valid.
    Marked,
}

/// The driver's side of the table.
pub struct Groups {
    members: Members,
    buckets: u32,
    links: Numbers,
    groups: u32,
    most_groups: u32,
    most_members: u32,
}

const fn member_offset(index: u32) -> usize {
    MulticastEntry::SIZE + index as usize * MulticastMember::SIZE
}

impl Groups {
    /// Log2 of the size of an entry with room for `members`. The card takes none under 128 bytes.
    pub fn log_entry(members: u32) -> u8 {
        member_offset(members).next_power_of_two().max(128).trailing_zeros() as u8
    }

    /// For a table of twice `buckets` entries, which is at least twice the limit of groups.
    pub fn new(
        private: Allocator,
        members: Members,
        buckets: u32,
        limits: &Limits,
    ) -> Result<Self> {
        let (most_groups, most_members) = (limits.multicast_groups, limits.group_members);
        let links = Numbers::new(private, "multicast groups", buckets, most_groups)?;
        Ok(Self { members, buckets, links, groups: 0, most_groups, most_members })
    }

    /// Adds a queue pair to a group that it is not in.
    pub fn attach(&mut self, commands: &mut Commands, group: Gid, qpn: Qpn) -> Result<()> {
        let Found { index, head, .. } = self.find(commands, group)?;
        let members = head.get(MulticastEntry::MEMBERS);
        let member = MulticastMember::ZERO
            .with(MulticastMember::VALID, self.members == Members::Marked)
            .with(MulticastMember::QPN, qpn);
        if members != 0 && head.get(MulticastEntry::GID) == group {
            if members == self.most_members {
                return Err(Error::Exhausted {
                    what: "places in the multicast group",
                    limit: members,
                });
            }
            commands.put(member_offset(members), &member.0);
            return self.write(commands, index, head.with(MulticastEntry::MEMBERS, members + 1));
        }
        if self.groups == self.most_groups {
            return Err(Error::Exhausted { what: "multicast groups", limit: self.most_groups });
        }
        let new =
            MulticastEntry::ZERO.with(MulticastEntry::GID, group).with(MulticastEntry::MEMBERS, 1);
        commands.stage(&[]);
        commands.put(member_offset(0), &member.0);
        if members == 0 {
            self.write(commands, index, new)?;
        } else {
            // The entry is complete before the chain leads to it.
            let link = self.links.take()?;
            let linked =
                self.write(commands, link, new).and_then(|()| self.relink(commands, index, link));
            linked.inspect_err(|_| self.links.give(link))?;
        }
        self.groups += 1;
        Ok(())
    }

    /// Takes a queue pair out of a group.
    pub fn detach(&mut self, commands: &mut Commands, group: Gid, qpn: Qpn) -> Result<()> {
        let Found { index, previous, head } = self.find(commands, group)?;
        let member = |place| commands.answer::<MulticastMember>(member_offset(place));
        let members = head.get(MulticastEntry::MEMBERS);
        let place = (0..members).find(|&place| member(place).get(MulticastMember::QPN) == qpn);
        let place = place.filter(|_| head.get(MulticastEntry::GID) == group);
        let place = place.ok_or(Error::bad_card("a multicast group without its member", qpn.0))?;
        if members > 1 {
            let last = member(members - 1);
            commands.put(member_offset(place), &last.0);
            commands.put(member_offset(members - 1), &MulticastMember::ZERO.0);
            return self.write(commands, index, head.with(MulticastEntry::MEMBERS, members - 1));
        }
        match (previous, head.get(MulticastEntry::NEXT)) {
            (Some(previous), next) => {
                self.relink(commands, previous, next)?;
                self.links.give(index);
            }
            (None, 0) => commands.send(Opcode::WRITE_MCG.on(index), &[])?,
            // A chain's start cannot move, so its second entry takes the first one's place.
            (None, next) => {
                let second = self.read(commands, next)?;
                self.write(commands, index, second)?;
                self.links.give(next);
            }
        }
        self.groups = self.groups.saturating_sub(1);
        Ok(())
    }

    /// Finds the group's entry, or else the end of its chain.
    fn find(&self, commands: &mut Commands, group: Gid) -> Result<Found> {
        let broken = |value| Error::bad_card("a broken multicast chain at entry", value);
        commands.stage(&group.0);
        let mut index = u32::from(commands.run(Opcode::MGID_HASH.plain().staged(), 0)? as u16);
        let (mut previous, mut valid) = (None, 0..self.buckets);
        for _ in 0..=self.links.taken() {
            if !valid.contains(&index) {
                break;
            }
            let head = self.read(commands, index)?;
            let (members, next) =
                (head.get(MulticastEntry::MEMBERS), head.get(MulticastEntry::NEXT));
            if members > self.most_members || members == 0 && (next != 0 || previous.is_some()) {
                break;
            }
            if next == 0 || head.get(MulticastEntry::GID) == group {
                return Ok(Found { index, previous, head });
            }
            (previous, index, valid) = (Some(index), next, self.buckets..2 * self.buckets);
        }
        Err(broken(index))
    }

    /// Reads an entry, and stages its members for [`write`](Self::write). The head counts them.
    fn read(&self, commands: &mut Commands, index: u32) -> Result<MulticastEntry> {
        let mut head: MulticastEntry = commands.query(Opcode::READ_MCG.on(index))?;
        commands.stage_answer();
        if self.members == Members::Marked {
            let member = |place| commands.answer::<MulticastMember>(member_offset(place));
            let free = (0..self.most_members).find(|&at| !member(at).get(MulticastMember::VALID));
            head.set(MulticastEntry::MEMBERS, free.unwrap_or(self.most_members));
        }
        Ok(head)
    }

    /// Writes an entry whose members have been staged.
    fn write(&self, commands: &mut Commands, index: u32, mut head: MulticastEntry) -> Result<()> {
        if self.members == Members::Marked {
            head.set(MulticastEntry::MEMBERS, 0);
        }
        commands.put(0, &head.0);
        commands.order(Opcode::WRITE_MCG.on(index).staged())
    }

    fn relink(&self, commands: &mut Commands, index: u32, next: u32) -> Result<()> {
        let head = self.read(commands, index)?;
        self.write(commands, index, head.with(MulticastEntry::NEXT, next))
    }
}
