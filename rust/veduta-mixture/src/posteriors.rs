//! Sparse posteriors of a chunk of descriptors under [`Gaussians`].

use fearless_simd::{dispatch, f32x16, prelude::*};
use fearless_simd_macros::simd;
use veduta_kernels::math::{as_vectors, as_vectors_mut, exp2, load_vector};
use veduta_kernels::matmul::Matrix;
use veduta_kernels::{AlignedVec, LANES, isa, pad_length};

use crate::Gaussians;

/// Posteriors more than this many bits below a descriptor's maximum are pruned.
const PRUNING_THRESHOLD_BITS: f32 = 6.0;
/// A 64-bit flag word covers this many components: the low half for x, and the high half for x′.
pub(crate) const COMPONENTS_PER_WORD: usize = 32;
/// Assignments are written in groups of this size, even if fewer flags are set, since a loop over
/// the exact count would be mispredicted for most descriptors.
const ASSIGNMENT_GROUP_SIZE: usize = 4;

/// A descriptor's row index in the high 8 bits, and the index of one of its flags in the low 24.
#[derive(Clone, Copy, Default)]
pub(crate) struct Assignment(u32);

impl Assignment {
    const ROW_SHIFT: u32 = 24;

    #[inline(always)]
    pub fn row(self) -> usize {
        (self.0 >> Self::ROW_SHIFT) as usize
    }

    #[inline(always)]
    fn flag_index(self) -> usize {
        self.0 as usize % (1 << Self::ROW_SHIFT)
    }

    #[inline(always)]
    pub fn component(self) -> usize {
        self.flag_index() / (2 * COMPONENTS_PER_WORD) * COMPONENTS_PER_WORD
            + self.flag_index() % COMPONENTS_PER_WORD
    }

    /// 0 for x, and 1 for x′.
    #[inline(always)]
    fn mirror_index(self) -> usize {
        self.flag_index() / COMPONENTS_PER_WORD % 2
    }
}

/// The posteriors of one chunk, and their scratch buffers.
pub(crate) struct Posteriors {
    row_count: usize,
    assignment_count: usize,
    /// SIMD vectors per padded descriptor.
    vectors_per_row: usize,
    assignments: Vec<Assignment>,
    /// Each assignment's density divided by its descriptor's maximum.
    relative_densities: AlignedVec,
    max_log_densities: [f32; Self::MAX_ROWS],
    /// For each descriptor, the reciprocal of the sum of its relative densities.
    normalisers: [f32; Self::MAX_ROWS],
    /// x², x and x′ for each descriptor.
    inputs: AlignedVec,
    even_terms: AlignedVec,
    odd_terms: AlignedVec,
    /// Base-2 log-densities, in flag order.
    log_densities: AlignedVec,
}

impl Posteriors {
    /// The chunk size, at which all buffers fit in the L1 cache.
    pub const MAX_ROWS: usize = 12;

    pub fn new(mixture: &Gaussians) -> Self {
        let row_count = Self::MAX_ROWS;
        let flags_per_row = 2 * COMPONENTS_PER_WORD * mixture.valid_flags.len();
        Self {
            row_count: 0,
            assignment_count: 0,
            vectors_per_row: mixture.padded_dimension / LANES,
            assignments: vec![
                Assignment::default();
                row_count * flags_per_row + ASSIGNMENT_GROUP_SIZE
            ],
            relative_densities: AlignedVec::zeros(row_count * flags_per_row),
            max_log_densities: [0.0; Self::MAX_ROWS],
            normalisers: [0.0; Self::MAX_ROWS],
            inputs: AlignedVec::zeros(row_count * 3 * mixture.padded_dimension),
            even_terms: AlignedVec::zeros(row_count * mixture.constants.len()),
            odd_terms: AlignedVec::zeros(row_count * mixture.constants.len()),
            log_densities: AlignedVec::zeros(row_count * flags_per_row),
        }
    }

    /// Computes the posteriors of the padded descriptors in `chunk`, overwriting the previous ones.
    pub fn compute(&mut self, mixture: &Gaussians, chunk: &[f32]) {
        self.row_count = chunk.len() / mixture.padded_dimension;
        dispatch!(isa::get_level(), simd => compute_terms(simd, mixture, chunk, self));
        dispatch!(isa::get_level(), simd => select_assignments(simd, mixture, self));
        dispatch!(isa::get_level(), simd => normalise_posteriors(simd, self));
    }

    /// Iterates over each assignment, its posterior, and its descriptor x or x′.
    #[inline(always)]
    pub fn iter(&self) -> impl Iterator<Item = (Assignment, f32, &[[f32; LANES]])> {
        let (inputs, vectors_per_row) = (as_vectors(&self.inputs), self.vectors_per_row);
        let retained = self.assignments[..self.assignment_count]
            .iter()
            .zip(self.relative_densities.iter());
        retained.map(move |(&assignment, density)| {
            let descriptor = &inputs
                [(3 * assignment.row() + 1 + assignment.mirror_index()) * vectors_per_row..]
                [..vectors_per_row];
            (
                assignment,
                density * self.normalisers[assignment.row()],
                descriptor,
            )
        })
    }

    /// Returns the chunk's base-2 log-likelihood.
    pub fn compute_log2_likelihood(&self) -> f64 {
        let rows = self
            .max_log_densities
            .iter()
            .zip(&self.normalisers)
            .take(self.row_count);
        rows.map(|(max_log_density, normaliser)| f64::from(max_log_density - normaliser.log2()))
            .sum()
    }
}

#[simd]
fn compute_terms<S: Simd>(
    simd: S,
    mixture: &Gaussians,
    chunk: &[f32],
    posteriors: &mut Posteriors,
) {
    let padded_dimension = mixture.padded_dimension;
    let vectors_per_row = posteriors.vectors_per_row;
    let depth = mixture.even_terms.depth();
    let signs = &as_vectors(&mixture.signs)[..vectors_per_row];
    let rows = as_vectors_mut(&mut posteriors.inputs).chunks_exact_mut(3 * vectors_per_row);
    for (values, inputs) in as_vectors(chunk).chunks_exact(vectors_per_row).zip(rows) {
        for vector in 0..vectors_per_row {
            let x = load_vector(simd, &values[vector]);
            (x * x).store_slice(&mut inputs[vector]);
            x.store_slice(&mut inputs[vectors_per_row + vector]);
            (x * load_vector(simd, &signs[vector]))
                .store_slice(&mut inputs[2 * vectors_per_row + vector]);
        }
    }
    let inputs = Matrix::from_rows(&posteriors.inputs, 3 * padded_dimension);
    let rows = 0..posteriors.row_count;
    mixture.even_terms.multiply(
        inputs.slice(rows.clone(), 0..depth),
        &mut posteriors.even_terms,
    );
    mixture.odd_terms.multiply(
        inputs.slice(rows, depth..2 * padded_dimension),
        &mut posteriors.odd_terms,
    );
}

#[simd]
fn select_assignments<S: Simd>(simd: S, mixture: &Gaussians, posteriors: &mut Posteriors) {
    let (constants, word_count) = (as_vectors(&mixture.constants), mixture.valid_flags.len());
    let even_terms = as_vectors(&posteriors.even_terms);
    let odd_terms = as_vectors(&posteriors.odd_terms);
    let log_densities = as_vectors_mut(&mut posteriors.log_densities);
    for row in 0..posteriors.row_count {
        let offset = row * constants.len();
        let mut max_log_density = f32x16::splat(simd, f32::NEG_INFINITY);
        let even_terms = &even_terms[offset..][..constants.len()];
        let odd_terms = &odd_terms[offset..][..constants.len()];
        for vector in 0..constants.len() {
            let even =
                load_vector(simd, &even_terms[vector]) + load_vector(simd, &constants[vector]);
            let odd = load_vector(simd, &odd_terms[vector]);
            let index = 4 * (row * word_count + vector / 2) + vector % 2;
            (even - odd).store_slice(&mut log_densities[index + 2]);
            (even + odd).store_slice(&mut log_densities[index]);
            max_log_density = max_log_density.max(even + odd.abs());
        }
        posteriors.max_log_densities[row] = max_log_density.reduce_max();
    }

    let mut assignment_count = 0;
    for (row, log_densities) in log_densities
        .as_chunks::<4>()
        .0
        .chunks_exact(word_count)
        .take(posteriors.row_count)
        .enumerate()
    {
        let cutoff = f32x16::splat(
            simd,
            posteriors.max_log_densities[row] - PRUNING_THRESHOLD_BITS,
        );
        for (word, (log_densities, valid_flags)) in
            log_densities.iter().zip(&mixture.valid_flags).enumerate()
        {
            let mut flags = 0;
            for vector in 0..4 {
                flags |= load_vector(simd, &log_densities[vector])
                    .simd_ge(cutoff)
                    .to_bitmask()
                    << (LANES * vector);
            }
            flags &= valid_flags;
            let offset = ((row << Assignment::ROW_SHIFT) + 2 * COMPONENTS_PER_WORD * word) as u32;
            let mut index = assignment_count;
            assignment_count += flags.count_ones() as usize;
            loop {
                for slot in &mut posteriors.assignments[index..][..ASSIGNMENT_GROUP_SIZE] {
                    *slot = Assignment(offset + flags.trailing_zeros());
                    flags &= flags.wrapping_sub(1);
                }
                if flags == 0 {
                    break;
                }
                index += ASSIGNMENT_GROUP_SIZE;
            }
        }
    }
    posteriors.assignment_count = assignment_count;
}

#[simd]
fn normalise_posteriors<S: Simd>(simd: S, posteriors: &mut Posteriors) {
    let assignments = &posteriors.assignments[..posteriors.assignment_count];
    let log_densities = &posteriors.log_densities[..];
    let relative_densities =
        &mut posteriors.relative_densities[..pad_length(posteriors.assignment_count)];
    let flags_per_row = log_densities.len() / Posteriors::MAX_ROWS;
    for (density, assignment) in relative_densities.iter_mut().zip(assignments) {
        *density = log_densities[assignment.row() * flags_per_row + assignment.flag_index()]
            - posteriors.max_log_densities[assignment.row()];
    }
    for vector in as_vectors_mut(relative_densities) {
        exp2(load_vector(simd, vector)).store_slice(vector);
    }
    let mut totals = [0.0; Posteriors::MAX_ROWS];
    for (density, assignment) in relative_densities.iter().zip(assignments) {
        totals[assignment.row()] += density;
    }
    posteriors.normalisers = totals.map(f32::recip);
}
