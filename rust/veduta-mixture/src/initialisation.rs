//! Initialisation of EM, by k-means++ or by a clustering that is robust to occlusion.
//!
//! When every row has outlier bins, distances between rows are mostly noise. The robust method
//! therefore runs k-means on rows whose bins are clipped to an inter-quantile range, and uses
//! medians as the cluster centres.

use std::borrow::Cow;

use fearless_simd::dispatch;
use rand::seq::index;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use veduta_kernels::math::{dot, find_first_argmax, find_min_max};
use veduta_kernels::matmul::{Matrix, PackedMatrix};
use veduta_kernels::{Result, isa, require};

/// Initialisation uses a subsample of the rows, of at least this size.
const MIN_SAMPLE_SIZE: usize = 1000;
const SAMPLE_ROWS_PER_CENTRE: usize = 50;
const SAMPLE_ROWS_PER_PROTOTYPE: usize = 100;
/// The number of candidates that greedy k-means++ evaluates for each centre.
const CANDIDATES_PER_CENTRE: usize = 4;
/// The quantiles to which bins are clipped. Occlusion mostly increases a bin, so the upper tail is
/// clipped more.
const CLIP_QUANTILES: [f64; 2] = [0.2, 0.75];
const K_MEANS_ITERATIONS: usize = 4;
/// The ratio of a Gaussian's standard deviation to its median absolute deviation.
const MAD_SCALE: f32 = 1.48;
/// Enough samples to estimate a median within a few percent.
const ERROR_SAMPLE_SIZE: usize = 4000;

/// A non-empty, row-major matrix of finite values.
pub(crate) struct DataMatrix<'a> {
    pub values: Cow<'a, [f32]>,
    pub row_length: usize,
}

impl<'a> DataMatrix<'a> {
    pub fn new(values: &'a [f32], row_length: usize) -> Result<Self> {
        require!(
            !values.is_empty() && values.len().is_multiple_of(row_length),
            "expected one or more rows of length {row_length}, got {} values",
            values.len()
        );
        // Sums of squared values must also be finite.
        let is_bounded = values
            .iter()
            .fold(true, |is_bounded, value| is_bounded & (value.abs() < 1e14));
        require!(
            is_bounded,
            "the rows contain NaN, infinity or values above 1e14"
        );
        Ok(Self {
            values: values.into(),
            row_length,
        })
    }

    pub fn row_count(&self) -> usize {
        self.values.len() / self.row_length
    }

    fn get_row(&self, index: usize) -> &[f32] {
        &self.values[index * self.row_length..][..self.row_length]
    }

    fn iter(&self) -> impl Iterator<Item = &[f32]> {
        self.values.chunks_exact(self.row_length)
    }

    pub fn select_rows(&self, indices: impl IntoIterator<Item = usize>) -> DataMatrix<'static> {
        let rows: Vec<_> = indices
            .into_iter()
            .map(|index| self.get_row(index))
            .collect();
        DataMatrix {
            values: rows.concat().into(),
            row_length: self.row_length,
        }
    }

    /// Returns at most `max_count` rows, in random order.
    pub fn sample_rows(&self, max_count: usize, rng: &mut Pcg64) -> DataMatrix<'static> {
        self.select_rows(index::sample(
            rng,
            self.row_count(),
            max_count.min(self.row_count()),
        ))
    }

    /// Returns enough random rows for an approximate fit of `prototype_count` prototypes.
    pub fn sample_for_prototypes(
        &self,
        prototype_count: usize,
        rng: &mut Pcg64,
    ) -> DataMatrix<'static> {
        self.sample_rows(
            MIN_SAMPLE_SIZE.max(SAMPLE_ROWS_PER_PROTOTYPE * prototype_count),
            rng,
        )
    }

    /// Returns enough evenly spaced rows to estimate a mean or a deviation.
    pub fn take_evenly_spaced(&self) -> DataMatrix<'static> {
        self.select_rows(
            (0..self.row_count()).step_by(self.row_count().div_ceil(2 * MIN_SAMPLE_SIZE)),
        )
    }

    pub fn find_min_max(&self) -> (f32, f32) {
        dispatch!(isa::get_level(), simd => find_min_max(simd, &self.values))
    }

    pub fn compute_mean(&self) -> Vec<f32> {
        let mut sums = vec![0.0; self.row_length];
        for row in self.iter() {
            sums.iter_mut()
                .zip(row)
                .for_each(|(sum, &value)| *sum += f64::from(value));
        }
        sums.iter()
            .map(|sum| (sum / self.row_count() as f64) as f32)
            .collect()
    }

    fn subtract_mean(&self) -> DataMatrix<'static> {
        let (mean, mut values) = (self.compute_mean(), self.values.to_vec());
        for row in values.chunks_exact_mut(self.row_length) {
            row.iter_mut()
                .zip(&mean)
                .for_each(|(value, mean)| *value -= mean);
        }
        DataMatrix {
            values: values.into(),
            row_length: self.row_length,
        }
    }

    fn compute_squared_norms(&self) -> Vec<f32> {
        self.iter()
            .map(|row| dispatch!(isa::get_level(), simd => dot(simd, row, row)))
            .collect()
    }

    /// Returns the square root of the columns' mean variance.
    pub fn compute_rms_deviation(&self) -> f32 {
        let centred = self.take_evenly_spaced().subtract_mean();
        let total: f64 = centred
            .compute_squared_norms()
            .into_iter()
            .map(f64::from)
            .sum();
        (total / centred.values.len() as f64).sqrt() as f32
    }

    fn as_matrix(&self) -> Matrix<'_> {
        Matrix::from_rows(&self.values, self.row_length)
    }

    /// Returns `cluster_count` rows chosen by greedy k-means++, with repeats if there are too few
    /// distinct rows.
    pub fn select_k_means_plus_plus(&self, cluster_count: usize, rng: &mut Pcg64) -> Vec<f32> {
        let sample = self.sample_rows(
            MIN_SAMPLE_SIZE.max(SAMPLE_ROWS_PER_CENTRE * cluster_count),
            rng,
        );
        let (centred, sample_size) = (sample.subtract_mean(), sample.row_count());
        let packed = PackedMatrix::new(centred.as_matrix().transpose());
        let norms = centred.compute_squared_norms();
        let (mut selected, mut candidates, mut min_distances) =
            (vec![], vec![0], vec![f32::MAX; sample_size]);
        for _ in 0..cluster_count {
            let mut distances =
                packed.multiply_to_vec(centred.select_rows(candidates.clone()).as_matrix());
            let mut gains = vec![];
            for (distances, &candidate) in distances.chunks_exact_mut(sample_size).zip(&candidates)
            {
                for ((distance, norm), min_distance) in
                    distances.iter_mut().zip(&norms).zip(&min_distances)
                {
                    *distance = (norms[candidate] + norm - 2.0 * *distance)
                        .max(0.0)
                        .min(*min_distance);
                }
                gains.push(-distances.iter().copied().map(f64::from).sum::<f64>());
            }
            let best = find_first_argmax(&gains);
            selected.push(candidates[best]);
            min_distances.copy_from_slice(&distances[best * sample_size..][..sample_size]);
            let cumulative = compute_cumulative_sums(min_distances.iter().copied());
            candidates = (0..CANDIDATES_PER_CENTRE)
                .map(|_| search_cumulative_sums(&cumulative, rng.random()))
                .collect();
        }
        sample.select_rows(selected).values.into_owned()
    }

    /// Returns each column's quantile at `probability`.
    fn compute_column_quantiles(&self, probability: f64) -> Vec<f32> {
        let compute_column_quantile =
            |bin| compute_quantile(self.iter().map(|row| row[bin]).collect(), probability);
        (0..self.row_length).map(compute_column_quantile).collect()
    }

    /// Returns each row's cluster index after `K_MEANS_ITERATIONS` iterations.
    fn run_k_means(&self, cluster_count: usize, rng: &mut Pcg64) -> Vec<usize> {
        let (mut means, mut assignments) =
            (self.select_k_means_plus_plus(cluster_count, rng), vec![]);
        for _ in 0..K_MEANS_ITERATIONS {
            let centres = DataMatrix {
                values: (&means).into(),
                row_length: self.row_length,
            };
            let norms = centres.compute_squared_norms();
            let mut products = PackedMatrix::new(centres.as_matrix().transpose())
                .multiply_to_vec(self.as_matrix());
            let find_nearest = |products: &mut [f32]| {
                products
                    .iter_mut()
                    .zip(&norms)
                    .for_each(|(product, norm)| *product -= norm / 2.0);
                find_first_argmax(products)
            };
            assignments = products
                .chunks_exact_mut(cluster_count)
                .map(find_nearest)
                .collect();
            self.update_centres(&assignments, &mut means, |members| members.compute_mean());
        }
        assignments
    }

    /// Sets the centre of each non-empty cluster to `compute_centre` of its rows.
    fn update_centres(
        &self,
        assignments: &[usize],
        centres: &mut [f32],
        compute_centre: impl Fn(&DataMatrix) -> Vec<f32>,
    ) {
        for (cluster, centre) in centres.chunks_exact_mut(self.row_length).enumerate() {
            let members =
                self.select_rows((0..assignments.len()).filter(|&row| assignments[row] == cluster));
            if members.row_count() > 0 {
                centre.copy_from_slice(&compute_centre(&members));
            }
        }
    }
}

/// An approximate clustering of at most a few thousand rows, with medians as centres.
pub(crate) struct MedianClusters {
    /// Shape (clusters, bins).
    pub centres: Vec<f32>,
    /// Shape (rows, bins): the centre of each row's cluster.
    assigned_centres: Vec<f32>,
    /// Shape (rows, bins): the absolute difference from `assigned_centres`.
    errors: Vec<f32>,
}

impl MedianClusters {
    /// Fits `cluster_count` clusters. The centre of an empty cluster is a random row.
    pub fn fit(rows: &DataMatrix, cluster_count: usize, rng: &mut Pcg64) -> Self {
        let [low, high] =
            CLIP_QUANTILES.map(|probability| rows.compute_column_quantiles(probability));
        let max_range = high
            .iter()
            .zip(&low)
            .map(|(high, low)| high - low)
            .fold(1e-30, f32::max);
        let mut clipped = rows.values.to_vec();
        for row in clipped.chunks_exact_mut(rows.row_length) {
            for (value, (low, high)) in row.iter_mut().zip(low.iter().zip(&high)) {
                *value = (value.max(*low).min(*high) - low) / max_range;
            }
        }
        let assignments = DataMatrix {
            values: clipped.into(),
            row_length: rows.row_length,
        }
        .run_k_means(cluster_count, rng);
        let fallback_centres =
            rows.select_rows((0..cluster_count).map(|_| rng.random_range(0..rows.row_count())));
        Self::from_assignments(rows, assignments, fallback_centres.values.into_owned())
    }

    /// Computes the medians for the given `assignments`. An empty cluster keeps its row of
    /// `centres`.
    pub fn from_assignments(
        rows: &DataMatrix,
        assignments: Vec<usize>,
        mut centres: Vec<f32>,
    ) -> Self {
        rows.update_centres(&assignments, &mut centres, |members| {
            members.compute_column_quantiles(0.5)
        });
        let assigned_centres = DataMatrix {
            values: (&centres).into(),
            row_length: rows.row_length,
        }
        .select_rows(assignments)
        .values
        .into_owned();
        let errors = rows
            .values
            .iter()
            .zip(&assigned_centres)
            .map(|(value, centre)| (value - centre).abs())
            .collect();
        Self {
            centres,
            assigned_centres,
            errors,
        }
    }

    /// Estimates the standard deviation from the median absolute error.
    pub fn estimate_deviation(&self) -> f32 {
        MAD_SCALE * compute_quantile(self.errors.clone(), 0.5)
    }

    /// Like [`Self::estimate_deviation`], with each bin weighted by its centre's magnitude.
    fn estimate_weighted_deviation(&self) -> f32 {
        // Systematic sampling of the cumulative mass selects each bin in proportion to its
        // magnitude.
        let cumulative_mass =
            compute_cumulative_sums(self.assigned_centres.iter().map(|value| value.abs()));
        let sample_error = |step| {
            self.errors
                [search_cumulative_sums(&cumulative_mass, step as f64 / ERROR_SAMPLE_SIZE as f64)]
        };
        MAD_SCALE * compute_quantile((0..ERROR_SAMPLE_SIZE).map(sample_error).collect(), 0.5)
    }
}

/// Estimates `min_deviation` for fitting up to `prototype_count` prototypes to `histograms`.
///
/// In real histograms, nearly empty bins have very low variance. Without a floor they determine the
/// prototypes, and the masks assign the large bins to the foreground. With `use_masks`, the floor
/// is therefore the mass-weighted deviation minus the unweighted one.
pub fn estimate_deviation_floor(
    histograms: &[f32],
    bin_count: usize,
    prototype_count: usize,
    use_masks: bool,
    seed: u64,
) -> Result<f32> {
    let rows = DataMatrix::new(histograms, bin_count)?;
    let mut rng = Pcg64::seed_from_u64(seed);
    let (min, max) = rows.find_min_max();
    // A smaller deviation would be negligible relative to the data range, or beyond the precision
    // or exponent range of f32.
    let numerical_floor = (1e-3 * (max - min)).max(1e-6 * max).max(1e-12);
    if !use_masks {
        return Ok(numerical_floor);
    }
    let prototype_count = prototype_count.clamp(1, rows.row_count());
    let clusters = MedianClusters::fit(
        &rows.sample_for_prototypes(prototype_count, &mut rng),
        2 * prototype_count,
        &mut rng,
    );
    Ok(numerical_floor.max(clusters.estimate_weighted_deviation() - clusters.estimate_deviation()))
}

fn compute_quantile(mut values: Vec<f32>, probability: f64) -> f32 {
    let rank = (probability * values.len() as f64) as usize;
    *values.select_nth_unstable_by(rank, f32::total_cmp).1
}

fn compute_cumulative_sums(values: impl Iterator<Item = f32>) -> Vec<f64> {
    let accumulate = |sum: &mut f64, value| {
        *sum += f64::from(value);
        Some(*sum)
    };
    values.scan(0.0, accumulate).collect()
}

/// Returns the first index at which `cumulative_sums` reaches `fraction` of the total.
fn search_cumulative_sums(cumulative_sums: &[f64], fraction: f64) -> usize {
    cumulative_sums
        .partition_point(|&sum| sum < fraction * cumulative_sums[cumulative_sums.len() - 1])
}
