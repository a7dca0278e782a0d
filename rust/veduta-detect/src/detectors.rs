//! A bank of linear detectors, with max pooling and thresholded pooling.
//!
//! A descriptor may end in an odd part, which changes sign when the photo is mirrored, while the
//! even part before it is invariant. A detector w then gives the higher score of a window and its
//! mirror image,
//!
//! s = w_even·d_even + |w_odd·d_odd|,
//!
//! at the cost of one dot product. Scores are pooled by their maximum, with ties resolved to the
//! earlier window, or by their excess over a threshold t: Σ max(s − t, 0)².

use fearless_simd::dispatch;
use veduta_kernels::int8::Int8Matrix;
use veduta_kernels::matmul::{Matrix, split_range};
use veduta_kernels::{Result, isa, require};

use crate::descriptors::DescriptorView;
use crate::pooling::{
    Activation, TILE_DETECTORS, TILE_WINDOWS, Tile, accumulate_attribution, accumulate_excess,
    collect_activations, copy_score_maps, update_maxima,
};
use crate::{Descriptors, suppress_non_maxima};

/// A bank of quantised detectors.
pub struct Detectors {
    even: Int8Matrix,
    odd: Option<Int8Matrix>,
    even_length: usize,
    shape: (usize, usize),
    detector_count: usize,
}

/// Two row-major arrays with one column per detector. A missing match has score −∞ and window −1.
pub struct Matches {
    /// The score of each match.
    pub scores: Vec<f32>,
    /// The window index of each match.
    pub windows: Vec<i32>,
}

impl Matches {
    fn new_missing(length: usize) -> Self {
        Self {
            scores: vec![f32::NEG_INFINITY; length],
            windows: vec![-1; length],
        }
    }
}

impl Detectors {
    /// Quantises `weights`, of shape (detectors, descriptor length). `segment_count` is the window
    /// size for raw descriptors and 1 for projected ones, whose last `odd_length` values may be
    /// odd.
    pub fn new(weights: Matrix, segment_count: usize, odd_length: usize) -> Result<Self> {
        let (detector_count, length) = (weights.row_count(), weights.column_count());
        require!(
            detector_count > 0,
            "there are no detectors: weights has 0 rows"
        );
        require!(
            segment_count > 0
                && length.is_multiple_of(segment_count)
                && odd_length < length
                && (odd_length == 0 || segment_count == 1),
            "cannot split {length} weights into {segment_count} segments with {odd_length} odd \
             values"
        );
        let even_length = length - odd_length;
        let quantise_columns = |columns| {
            Int8Matrix::new(
                weights.slice(0..detector_count, columns).transpose(),
                segment_count,
            )
        };
        let odd = (odd_length > 0).then(|| quantise_columns(even_length..length));
        Ok(Self {
            even: quantise_columns(0..even_length),
            odd,
            even_length,
            shape: (segment_count, length),
            detector_count,
        })
    }

    /// Creates a bank with the same descriptor layout and new `weights`.
    pub fn with_weights(&self, weights: Matrix) -> Result<Self> {
        let (segment_count, length) = self.shape;
        Self::new(weights, segment_count, length - self.even_length)
    }

    /// The number of detectors.
    pub fn detector_count(&self) -> usize {
        self.detector_count
    }

    /// Returns each detector's highest-scoring window in each band, with shape (bands, detectors).
    pub fn find_best_per_band(&self, photo: &Descriptors) -> Result<Matches> {
        let width = self.even.padded_column_count();
        let Matches {
            mut scores,
            mut windows,
        } = Matches::new_missing(photo.windows().bands().len() * width);
        self.scan_tiles(&photo.view(), |band, first_detector, tile| {
            let index = band * width + first_detector;
            dispatch!(isa::get_level(), simd => {
                update_maxima(
                    simd, tile, photo.scales(), &mut scores[index..], &mut windows[index..],
                )
            });
        })?;
        Ok(Matches {
            scores: self.remove_padding(&scores),
            windows: self.remove_padding(&windows),
        })
    }

    /// Returns each detector's highest-scoring window over all bands, with shape (detectors,).
    pub fn find_best_in_photo(&self, photo: &Descriptors) -> Result<Matches> {
        let band_matches = self.find_best_per_band(photo)?;
        let mut best = Matches::new_missing(self.detector_count);
        for (index, (&score, &window)) in band_matches
            .scores
            .iter()
            .zip(&band_matches.windows)
            .enumerate()
        {
            let detector = index % self.detector_count;
            if score > best.scores[detector] {
                (best.scores[detector], best.windows[detector]) = (score, window);
            }
        }
        Ok(best)
    }

    /// Returns Σ max(score − `threshold`, 0)² over each band's windows, with shape (bands,
    /// detectors).
    pub fn pool_excess(&self, photo: &Descriptors, threshold: f32) -> Result<Vec<f32>> {
        let width = self.even.padded_column_count();
        let mut sums = vec![0.0; photo.windows().bands().len() * width];
        self.scan_tiles(&photo.view(), |band, first_detector, tile| {
            let sums = &mut sums[band * width + first_detector..];
            dispatch!(isa::get_level(), simd => {
                accumulate_excess(simd, tile, photo.scales(), threshold, sums)
            });
        })?;
        Ok(self.remove_padding(&sums))
    }

    /// Returns the result of [`Self::pool_excess`], and the activations of each tile of detectors.
    pub(crate) fn compute_activations(
        &self,
        photo: &DescriptorView,
        threshold: f32,
    ) -> Result<(Vec<f32>, Vec<Vec<Activation>>)> {
        let width = self.even.padded_column_count();
        let mut sums = vec![0.0; photo.bands.len() * width];
        let mut activations = vec![vec![]; width.div_ceil(TILE_DETECTORS)];
        self.scan_tiles(photo, |band, first_detector, tile| {
            let activations = &mut activations[first_detector / TILE_DETECTORS];
            let remaining_count = self.detector_count - first_detector;
            let sums = &mut sums[band * width + first_detector..];
            dispatch!(isa::get_level(), simd => {
                accumulate_excess(simd, tile, &photo.scales, threshold, sums)
            });
            dispatch!(isa::get_level(), simd => {
                collect_activations(
                    simd, tile, &photo.scales, threshold, band, remaining_count, activations,
                )
            });
        })?;
        Ok((self.remove_padding(&sums), activations))
    }

    /// Returns each window's contribution to `weights · pool_excess(photo, threshold)`.
    pub fn compute_attribution(
        &self,
        photo: &Descriptors,
        threshold: f32,
        weights: &[f32],
    ) -> Result<Vec<f32>> {
        require!(
            weights.len() == photo.windows().bands().len() * self.detector_count,
            "expected a weight for each band and detector, got {} weights",
            weights.len()
        );
        let padding = vec![0.0; self.even.padded_column_count() - self.detector_count];
        let weights: Vec<_> = weights
            .chunks(self.detector_count)
            .map(|band| [band, &padding].concat())
            .collect();
        let mut attribution = vec![0.0; photo.scales().len()];
        self.scan_tiles(&photo.view(), |band, first_detector, tile| {
            let (scales, weights) = (photo.scales(), &weights[band][first_detector..]);
            dispatch!(isa::get_level(), simd => {
                accumulate_attribution(simd, tile, scales, threshold, weights, &mut attribution)
            });
        })?;
        Ok(attribution)
    }

    /// Returns each detector's `limit` highest-scoring windows after [`suppress_non_maxima`], with
    /// shape (`limit`, detectors).
    pub fn find_top_matches(
        &self,
        photo: &Descriptors,
        limit: usize,
        max_overlap: f32,
    ) -> Result<Matches> {
        require!(
            (1..=1024).contains(&limit),
            "limit is {limit}; use 1 to 1,024 matches per photo"
        );
        let boxes = photo.windows().boxes();
        let mut matches = Matches::new_missing(limit * self.detector_count);
        let mut maps = vec![0.0; TILE_DETECTORS * boxes.len()];
        self.scan_tiles(&photo.view(), |_, first_detector, tile| {
            dispatch!(isa::get_level(), simd => {
                copy_score_maps(simd, tile, photo.scales(), &mut maps)
            });
            if tile.windows.end == boxes.len() {
                for (detector, map) in
                    (first_detector..self.detector_count).zip(maps.chunks_exact(boxes.len()))
                {
                    for (rank, window) in suppress_non_maxima(boxes, map, max_overlap, limit)
                        .into_iter()
                        .enumerate()
                    {
                        matches.scores[rank * self.detector_count + detector] = map[window];
                        matches.windows[rank * self.detector_count + detector] = window as i32;
                    }
                }
            }
        })?;
        Ok(matches)
    }

    /// Calls `pool(band, first_detector, tile)` for every tile. The outer loop is over detectors,
    /// and the inner loop over windows.
    fn scan_tiles(
        &self,
        photo: &DescriptorView,
        mut pool: impl FnMut(usize, usize, &Tile),
    ) -> Result<()> {
        require!(
            photo.shape == self.shape,
            "the descriptors have (segments, length) {:?}, but the detectors expect {:?}",
            photo.shape,
            self.shape
        );
        let mut tile = Tile::new();
        for detectors in split_range(0..self.even.padded_column_count(), TILE_DETECTORS) {
            for (band, band_windows) in photo.bands.iter().enumerate() {
                for windows in split_range(band_windows.clone(), TILE_WINDOWS) {
                    self.even.multiply(
                        photo.slice_rows(windows.clone(), 0),
                        detectors.clone(),
                        &mut tile.even,
                    );
                    if let Some(odd) = &self.odd {
                        odd.multiply(
                            photo.slice_rows(windows.clone(), self.even_length),
                            detectors.clone(),
                            &mut tile.odd,
                        );
                    }
                    (tile.windows, tile.width) = (windows, detectors.len());
                    pool(band, detectors.start, &tile);
                }
            }
        }
        Ok(())
    }

    fn remove_padding<T: Copy>(&self, rows: &[T]) -> Vec<T> {
        rows.chunks(self.even.padded_column_count())
            .map(|row| &row[..self.detector_count])
            .collect::<Vec<_>>()
            .concat()
    }
}

/// Prepends a row of column totals to `band_sums`, which has shape (bands, `detector_count`).
pub fn prepend_band_totals(band_sums: Vec<f32>, detector_count: usize) -> Vec<f32> {
    let mut totals = vec![0.0; detector_count];
    for band in band_sums.chunks_exact(detector_count) {
        totals
            .iter_mut()
            .zip(band)
            .for_each(|(total, sum)| *total += sum);
    }
    [totals, band_sums].concat()
}
