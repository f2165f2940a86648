//! A list in private memory, for the few things that have no useful bound.

use core::iter;

use super::{Allocator, Private};
use crate::Result;

#[derive(Debug)]
struct Node<T> {
    item: T,
    next: Option<Private<Self>>,
}

/// A singly linked list whose items never move.
#[derive(Debug)]
pub struct List<T>(Option<Private<Node<T>>>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> List<T> {
    /// Puts `item` first, and returns it in its place.
    pub fn push(&mut self, allocator: Allocator, item: T) -> Result<&T> {
        let mut node = allocator.boxed(Node { item, next: None })?;
        node.next = self.0.take();
        Ok(&self.0.insert(node).item)
    }

    /// The items, newest first.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        iter::successors(self.0.as_deref(), |node| node.next.as_deref()).map(|node| &node.item)
    }

    /// The newest item.
    pub fn first(&self) -> Option<&T> {
        self.iter().next()
    }

    /// Moves the first item, if there is one, to the front of `other`.
    pub fn move_first_to(&mut self, other: &mut Self) {
        if let Some(mut node) = self.0.take() {
            self.0 = core::mem::replace(&mut node.next, other.0.take());
            other.0 = Some(node);
        }
    }

    /// Drops every item that `keeps` does not want.
    pub fn retain(&mut self, mut keeps: impl FnMut(&T) -> bool) {
        let mut link = &mut self.0;
        loop {
            if let Some(mut unwanted) = link.take_if(|node| !keeps(&node.item)) {
                core::mem::swap(link, &mut unwanted.next);
            } else {
                let Some(node) = link else { return };
                link = &mut node.next;
            }
        }
    }

    /// Drops the first item that `matches`, and tells whether there was one.
    pub fn remove(&mut self, mut matches: impl FnMut(&T) -> bool) -> bool {
        let mut link = &mut self.0;
        loop {
            match link {
                None => return false,
                Some(node) if matches(&node.item) => {
                    *link = node.next.take();
                    return true;
                }
                Some(node) => link = &mut node.next,
            }
        }
    }
}

impl<T> Drop for List<T> {
    /// One node at a time, because recursion would use stack in proportion to the length.
    fn drop(&mut self) {
        while let Some(mut node) = self.0.take() {
            self.0 = node.next.take();
        }
    }
}
