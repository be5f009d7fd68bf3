use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

/// One end of a connection. The origin is the end that opened it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Side {
    Origin,
    Remote,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Origin, Self::Remote];

    pub fn other(self) -> Self {
        if self == Self::Origin { Self::Remote } else { Self::Origin }
    }
}

/// A value for each end, or for what each end sends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sides<T> {
    pub origin: T,
    pub remote: T,
}

impl<T> Sides<T> {
    pub(crate) fn from_fn(mut value: impl FnMut(Side) -> T) -> Self {
        Self { origin: value(Side::Origin), remote: value(Side::Remote) }
    }

    pub(crate) fn swap(&mut self) {
        std::mem::swap(&mut self.origin, &mut self.remote);
    }
}

impl<T> Index<Side> for Sides<T> {
    type Output = T;

    fn index(&self, side: Side) -> &T {
        if side == Side::Origin { &self.origin } else { &self.remote }
    }
}

impl<T> IndexMut<Side> for Sides<T> {
    fn index_mut(&mut self, side: Side) -> &mut T {
        if side == Side::Origin { &mut self.origin } else { &mut self.remote }
    }
}
