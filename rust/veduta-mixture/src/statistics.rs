//! The sufficient statistics that the expectation step passes to the maximisation step.

use rayon::prelude::*;

/// Statistics are summed in f32 within blocks of this many rows, and in f64 across blocks.
const ROWS_PER_BLOCK: usize = 512;
/// The number of blocks processed per parallel batch, which bounds memory use.
const BLOCKS_PER_BATCH: usize = 64;

/// The sufficient statistics of all rows.
#[derive(Debug, PartialEq)]
pub struct Statistics {
    /// Σ_t ln p(h_t).
    pub log_likelihood: f64,
    /// Σ_t q_tb: each component's total posterior.
    pub counts: Vec<f64>,
    /// The moments of the components, with shape (components, bins).
    pub components: Vec<Moments>,
    /// The moments of the foreground class, with shape (bins,). Unused without occlusion.
    pub foreground: Vec<Moments>,
}

/// Weighted sums of one bin's differences d from the current mean. Centring preserves f32 precision
/// for data far from the origin.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Moments {
    /// Σw.
    pub weight: f64,
    /// Σwd.
    pub first: f64,
    /// Σwd².
    pub second: f64,
}

/// Sums over a block of rows. The layout of `moments` depends on the kernel.
pub(crate) struct BlockSums<T> {
    pub log_likelihood: f64,
    pub counts: Vec<T>,
    pub moments: Vec<T>,
}

/// Sums `sum_block` over fixed blocks of `rows` in a fixed order, so the result is independent of
/// the thread count.
pub(crate) fn sum_blocks(
    rows: &[f32],
    row_length: usize,
    sum_block: impl Fn(&[f32]) -> BlockSums<f32> + Sync,
) -> BlockSums<f64> {
    let empty = sum_block(&[]);
    let mut total = BlockSums {
        log_likelihood: 0.0,
        counts: vec![0.0; empty.counts.len()],
        moments: vec![0.0; empty.moments.len()],
    };
    let accumulate = |totals: &mut [f64], values: Vec<f32>| {
        totals
            .iter_mut()
            .zip(values)
            .for_each(|(total, value)| *total += f64::from(value));
    };
    for batch in rows.chunks(BLOCKS_PER_BATCH * ROWS_PER_BLOCK * row_length) {
        let blocks: Vec<_> = batch
            .par_chunks(ROWS_PER_BLOCK * row_length)
            .map(&sum_block)
            .collect();
        for block in blocks {
            total.log_likelihood += block.log_likelihood;
            accumulate(&mut total.counts, block.counts);
            accumulate(&mut total.moments, block.moments);
        }
    }
    total
}
