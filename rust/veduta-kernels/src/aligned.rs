//! An f32 buffer aligned to a cache line. In a plain `Vec`, every AVX-512 access may span two
//! lines.

use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};

use crate::LANES;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct CacheLine(pub [f32; LANES]);

/// A 64-byte-aligned buffer that dereferences to `[f32]`. Its length is a multiple of [`LANES`].
#[derive(Clone, Default)]
pub struct AlignedVec(Vec<CacheLine>);

impl AlignedVec {
    /// Allocates `length` zeros, rounded up to a multiple of [`LANES`].
    pub fn zeros(length: usize) -> Self {
        Self(vec![CacheLine::zeroed(); length.div_ceil(LANES)])
    }

    /// Copies `values`, and pads the end with zeros.
    pub fn from_slice(values: &[f32]) -> Self {
        let mut copy = Self::zeros(values.len());
        copy[..values.len()].copy_from_slice(values);
        copy
    }
}

impl Deref for AlignedVec {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0)
    }
}

impl DerefMut for AlignedVec {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}
