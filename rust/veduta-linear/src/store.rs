//! Storage for training vectors, quantised to 16 bits: in memory up to a limit, then in a temporary
//! file.
//!
//! Rows are read back as (vector − mean) · scales, which gives each encoder's block its weighted
//! fraction of a total variance of 1. The caller folds the mean and scales into the fitted weights
//! and biases.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::sync::Mutex;

use fearless_simd::{Simd, dispatch};
use fearless_simd_macros::simd;
use memmap2::MmapMut;
use rayon::prelude::*;
use veduta_kernels::math::{ROUNDING_BIAS, find_min_max};
use veduta_kernels::{isa, require};

use crate::Result;

/// Variance equalisation adds this fraction of the block's mean standard deviation to each
/// feature's, which limits the gain of nearly constant features.
const EQUALISATION_FLOOR: f64 = 0.3;
/// The floor on a block's variance. Anything smaller is rounding noise.
const MIN_VARIANCE: f64 = 1e-6;

/// The size of each memory mapping. Mappings use huge pages, since page faults dominate the time to
/// fill them.
const CHUNK_BYTES: usize = 32 << 20;

/// The contiguous features that one encoder contributes to a vector.
#[derive(Clone, Copy, Debug)]
pub struct FeatureBlock {
    /// The number of features.
    pub length: usize,
    /// The block's variance after standardisation, relative to the other blocks'.
    pub weight: f64,
    /// Whether to equalise the variances of the block's features.
    pub equalise_variance: bool,
    /// Whether the encoder was fitted with the labels of some rows.
    pub supervised: bool,
}

/// The per-feature transform `(value − mean) · scale`.
#[derive(Clone, Debug)]
pub struct Standardisation {
    /// The mean vector.
    pub mean: Vec<f32>,
    /// The scale of each feature.
    pub scales: Vec<f32>,
}

/// Vectors of equal length, in insertion order.
pub struct VectorStore {
    pub(crate) blocks: Vec<FeatureBlock>,
    max_rows_in_memory: usize,
    rows_per_chunk: usize,
    chunks: Vec<MmapMut>,
    file: Option<Mutex<File>>,
    /// The quantisation scale of each row.
    quantisation_scales: Vec<f32>,
    sums: Vec<f64>,
    sums_of_squares: Vec<f64>,
}

impl VectorStore {
    /// Creates an empty store that uses at most about `max_memory_bytes` of memory.
    pub fn new(blocks: Vec<FeatureBlock>, max_memory_bytes: usize) -> Result<Self> {
        require!(
            !blocks.is_empty()
                && blocks
                    .iter()
                    .all(|block| (1..1 << 28).contains(&block.length) && block.weight > 0.0),
            "expected at least one block, each with a length in 1..2²⁸ and a positive weight"
        );
        let row_length: usize = blocks.iter().map(|block| block.length).sum();
        Ok(Self {
            blocks,
            max_rows_in_memory: max_memory_bytes / (size_of::<i16>() * row_length),
            rows_per_chunk: CHUNK_BYTES.div_ceil(size_of::<i16>() * row_length),
            chunks: vec![],
            file: None,
            quantisation_scales: vec![],
            sums: vec![0.0; row_length],
            sums_of_squares: vec![0.0; row_length],
        })
    }

    /// The number of vectors.
    pub fn row_count(&self) -> usize {
        self.quantisation_scales.len()
    }

    /// The number of features in each vector.
    pub fn row_length(&self) -> usize {
        self.sums.len()
    }

    /// Appends `vector`, which must have [`Self::row_length`] finite values.
    pub fn push(&mut self, vector: &[f32]) -> Result<()> {
        require!(
            vector.len() == self.row_length(),
            "expected {} values, not {}",
            self.row_length(),
            vector.len()
        );
        require!(
            vector
                .iter()
                .fold(true, |is_finite, value| is_finite & value.is_finite()),
            "the vector contains NaN or infinity"
        );
        let mut quantised = vec![0; vector.len()];
        let quantisation_scale = dispatch!(isa::get_level(), simd => {
            quantise_and_accumulate(
                simd, vector, &mut quantised, &mut self.sums, &mut self.sums_of_squares,
            )
        });
        if self.row_count() < self.max_rows_in_memory {
            let (bytes, row_in_chunk): (&[u8], _) = (
                bytemuck::cast_slice(&quantised),
                self.row_count() % self.rows_per_chunk,
            );
            if row_in_chunk == 0 {
                let chunk = MmapMut::map_anon(self.rows_per_chunk * bytes.len())?;
                #[cfg(target_os = "linux")]
                chunk.advise(memmap2::Advice::HugePage).ok();
                self.chunks.push(chunk);
            }
            let chunk = self
                .chunks
                .last_mut()
                .expect("the first row allocated a chunk");
            chunk[row_in_chunk * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
        } else {
            let file = match &mut self.file {
                Some(file) => file,
                empty => empty.insert(Mutex::new(tempfile::tempfile()?)),
            };
            let file = file
                .get_mut()
                .expect("no thread panics while holding the lock");
            file.seek(SeekFrom::End(0))?;
            file.write_all(bytemuck::cast_slice(&quantised))?;
        }
        self.quantisation_scales.push(quantisation_scale);
        Ok(())
    }

    /// Iterates over the blocks with their column ranges.
    pub(crate) fn block_ranges(&self) -> impl Iterator<Item = (Range<usize>, FeatureBlock)> {
        self.blocks.iter().scan(0, |end, &block| {
            *end += block.length;
            Some((*end - block.length..*end, block))
        })
    }

    /// Computes the standardisation of the stored vectors.
    pub fn compute_standardisation(&self) -> Standardisation {
        let (row_count, mut scales) = (self.row_count().max(1) as f64, vec![]);
        let total_weight: f64 = self.blocks.iter().map(|block| block.weight).sum();
        for (columns, block) in self.block_ranges() {
            let compute_variance = |column: usize| {
                self.sums_of_squares[column] / row_count - (self.sums[column] / row_count).powi(2)
            };
            let deviations: Vec<_> = columns
                .map(|column| compute_variance(column).max(0.0).sqrt())
                .collect();
            let mean_deviation = deviations.iter().sum::<f64>() / block.length as f64 + 1e-9;
            let compute_gain = |deviation: f64| {
                if block.equalise_variance {
                    mean_deviation / (deviation + EQUALISATION_FLOOR * mean_deviation)
                } else {
                    1.0
                }
            };
            let variance: f64 = deviations
                .iter()
                .map(|&deviation| (deviation * compute_gain(deviation)).powi(2))
                .sum();
            let scale = (block.weight / total_weight / variance.max(MIN_VARIANCE)).sqrt();
            scales.extend(
                deviations
                    .iter()
                    .map(|&deviation| (scale * compute_gain(deviation)) as f32),
            );
        }
        Standardisation {
            mean: self
                .sums
                .iter()
                .map(|sum| (sum / row_count) as f32)
                .collect(),
            scales,
        }
    }

    /// Writes the standardised submatrix `[rows, columns]` to `output`, row-major.
    pub fn read_rows(
        &self,
        rows: &[usize],
        columns: Range<usize>,
        standardisation: &Standardisation,
        output: &mut Vec<f32>,
    ) -> Result<()> {
        require!(
            rows.iter().all(|&row| row < self.row_count())
                && !columns.is_empty()
                && columns.end <= self.row_length(),
            "rows or columns {columns:?} are out of bounds for a store of {} rows and {} columns",
            self.row_count(),
            self.row_length()
        );
        output.resize(rows.len() * columns.len(), 0.0);
        let mean = &standardisation.mean[columns.clone()];
        let scales = &standardisation.scales[columns.clone()];
        output
            .par_chunks_mut(columns.len())
            .zip(rows)
            .try_for_each_init(Vec::new, |buffer, (output, &row)| {
                let quantised = if row < self.max_rows_in_memory {
                    let chunk: &[i16] =
                        bytemuck::cast_slice(&self.chunks[row / self.rows_per_chunk]);
                    &chunk[row % self.rows_per_chunk * self.row_length()..][columns.clone()]
                } else {
                    self.read_spilled_row(row, columns.clone(), buffer)?
                };
                dispatch!(isa::get_level(), simd => {
                    dequantise_and_standardise(
                        simd, quantised, self.quantisation_scales[row], mean, scales, output,
                    )
                });
                Ok(())
            })
    }

    fn read_spilled_row<'a>(
        &self,
        row: usize,
        columns: Range<usize>,
        buffer: &'a mut Vec<i16>,
    ) -> Result<&'a [i16]> {
        let start = (row - self.max_rows_in_memory) * self.row_length() + columns.start;
        buffer.resize(columns.len(), 0);
        let file = self
            .file
            .as_ref()
            .expect("rows beyond max_rows_in_memory are in the file");
        let mut file = file
            .lock()
            .expect("no thread panics while holding the lock");
        file.seek(SeekFrom::Start((start * size_of::<i16>()) as u64))?;
        file.read_exact(bytemuck::cast_slice_mut(buffer))?;
        Ok(buffer)
    }
}

/// Writes `vector` to `quantised`, adds it to `sums` and `sums_of_squares`, and returns its
/// quantisation scale.
#[simd]
fn quantise_and_accumulate<S: Simd>(
    simd: S,
    vector: &[f32],
    quantised: &mut [i16],
    sums: &mut [f64],
    sums_of_squares: &mut [f64],
) -> f32 {
    let (min, max) = find_min_max(simd, vector);
    let quantisation_scale = max.max(-min).max(1e-20) / f32::from(i16::MAX);
    for (level, &value) in quantised.iter_mut().zip(vector) {
        *level = (value / quantisation_scale + ROUNDING_BIAS).to_bits() as i16;
    }
    for ((sum, sum_of_squares), &value) in sums.iter_mut().zip(sums_of_squares).zip(vector) {
        *sum += f64::from(value);
        *sum_of_squares += f64::from(value) * f64::from(value);
    }
    quantisation_scale
}

#[simd]
fn dequantise_and_standardise<S: Simd>(
    _: S,
    quantised: &[i16],
    quantisation_scale: f32,
    mean: &[f32],
    scales: &[f32],
    output: &mut [f32],
) {
    for ((output, &level), (mean, scale)) in output
        .iter_mut()
        .zip(quantised)
        .zip(mean.iter().zip(scales))
    {
        *output = (f32::from(level) * quantisation_scale - mean) * scale;
    }
}
