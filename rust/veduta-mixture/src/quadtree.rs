//! The concept quadtree (Perina, Cristani and Murino 2010).
//!
//! The items of level 0 are whole photos. At each level, distillation fits prototypes to the
//! unlabelled items, and specialisation assigns each item the nearest prototype of this or an
//! earlier level, by
//!
//! D = 1 − Σ_i min(h_i, μ_i) / Σ_i h_i.
//!
//! An item with D < τ keeps that label, and any other is split into four. The last level labels
//! every item.
//!
//! There are two differences from the paper. The model is fitted to square roots of the histograms,
//! and its prototypes are squared and rescaled for D, because on raw histograms it assigns the
//! largest bins to the foreground. D also excludes any part of the histogram that is constant
//! across photos, such as the hue of greyscale photos.

use std::ops::Range;

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use veduta_kernels::{Monitor, Result, require};

use crate::initialisation::DataMatrix;
use crate::{BackgroundSettings, Mixture, compute_intersection_distances, fit_background};

/// As in the paper, a prototype must label more items than this to become a concept.
const CONCEPT_SIZE_THRESHOLD: usize = 5;
/// More items would slow the fit with little effect on the prototypes.
const MAX_FIT_ITEMS: usize = 20_000;
/// A bin that varies by no more than this between sectors is treated as constant.
const CONSTANT_BIN_TOLERANCE: f32 = 1e-5;

/// One of the histograms that are concatenated in a sector.
#[derive(Clone, Debug)]
pub struct HistogramPart {
    /// The part's range of bins.
    pub bins: Range<usize>,
    /// The sum of the part's bins.
    pub total: f32,
}

/// The input layout and split threshold of a tree.
#[derive(Clone, Debug)]
pub struct TreeShape {
    /// Sectors along each side of the finest grid: a power of two.
    pub side: usize,
    /// The histograms of a sector, in order.
    pub parts: Vec<HistogramPart>,
    /// τ: the distance at or above which a sector is split.
    pub tau: f32,
}

/// A level's fitted model, and which of its prototypes became concepts.
#[derive(Clone, Debug)]
pub struct TreeLevel {
    /// Fitted to square roots of histograms.
    pub mixture: Mixture,
    /// The indices of the prototypes that became concepts.
    pub concept_prototypes: Vec<usize>,
}

/// The labels of one photo's finest sectors, row by row.
pub struct TreeLabels {
    /// Each sector's concept index.
    pub labels: Vec<usize>,
    /// The tree level at which each sector was labelled.
    pub levels: Vec<usize>,
}

/// A fitted concept quadtree. Concept indices start at 0 and increase with the level.
#[derive(Clone)]
pub struct Quadtree {
    shape: TreeShape,
    levels: Vec<TreeLevel>,
    varying_bins: Vec<bool>,
    prototypes: Vec<f32>,
    /// `prototypes` restricted to the varying bins.
    varying_prototypes: Vec<f32>,
}

impl Quadtree {
    /// Builds a tree from fitted `levels`, which are fewer than the depth if no sector remained to
    /// split. `varying_bins` marks the bins that D uses.
    pub fn new(shape: TreeShape, levels: Vec<TreeLevel>, varying_bins: Vec<bool>) -> Result<Self> {
        require!(
            shape.side.is_power_of_two() && shape.side <= 256 && levels.len() <= shape.depth(),
            "cannot build {} levels on a grid of side {}, which must be a power of two up to 256",
            levels.len(),
            shape.side
        );
        require!(
            shape.bin_count() == varying_bins.len() && varying_bins.contains(&true),
            "varying_bins must have {} elements, at least one of them true",
            shape.bin_count()
        );
        let mut tree = Self {
            shape,
            levels: vec![],
            varying_bins,
            prototypes: vec![],
            varying_prototypes: vec![],
        };
        for level in levels {
            tree.push_level(level)?;
        }
        Ok(tree)
    }

    /// Fits a tree to `histograms`, of shape (photos, side, side, bins). Each level adds up to
    /// `settings.prototype_count` concepts.
    pub fn fit(
        histograms: &[f32],
        shape: TreeShape,
        settings: &BackgroundSettings,
        monitor: &Monitor,
    ) -> Result<Self> {
        let (bin_count, mut rng) = (shape.bin_count(), Pcg64::seed_from_u64(settings.seed));
        let varying_bins =
            find_varying_bins(&DataMatrix::new(histograms, bin_count)?, &shape.parts);
        let mut tree = Self::new(shape, vec![], varying_bins)?;
        let (depth, values_per_photo) = (tree.shape.depth(), tree.shape.side.pow(2) * bin_count);
        require!(
            histograms.len().is_multiple_of(values_per_photo),
            "each photo needs {values_per_photo} values"
        );
        monitor.set_total_steps(
            settings
                .n_init
                .saturating_mul(settings.max_iter)
                .saturating_mul(depth),
        );
        let photos = histograms.chunks_exact(values_per_photo);
        let mut pending: Vec<_> = photos.map(|photo| (photo, Sector::default())).collect();
        while !pending.is_empty() && tree.levels.len() < depth {
            let items: Vec<_> = pending
                .iter()
                .flat_map(|(photo, sector)| tree.compute_sector_histogram(photo, *sector))
                .collect();
            let mut square_roots = DataMatrix::new(&items, bin_count)?
                .sample_rows(MAX_FIT_ITEMS, &mut rng)
                .values
                .into_owned();
            square_roots
                .iter_mut()
                .for_each(|value| *value = value.sqrt());
            let prototype_count = settings.prototype_count.min(square_roots.len() / bin_count);
            let settings = BackgroundSettings {
                prototype_count,
                seed: rng.random(),
                ..*settings
            };
            let mixture = fit_background(&square_roots, bin_count, &settings, monitor)?.mixture;
            let kept = tree.select_concepts(&mixture, &items)?;
            tree.push_level(TreeLevel {
                mixture,
                concept_prototypes: kept,
            })?;
            let labels = tree.assign_concepts(&items, tree.levels.len() - 1)?;
            let unlabelled = pending
                .into_iter()
                .zip(labels)
                .filter(|(_, label)| label.is_none());
            pending = unlabelled
                .flat_map(|((photo, sector), _)| {
                    sector
                        .split_into_quadrants()
                        .map(|quadrant| (photo, quadrant))
                })
                .collect();
        }
        Ok(tree)
    }

    /// The fitted levels.
    pub fn levels(&self) -> &[TreeLevel] {
        &self.levels
    }

    /// Whether D uses each bin.
    pub fn varying_bins(&self) -> &[bool] {
        &self.varying_bins
    }

    /// The concept histograms, with shape (concepts, bins). Each part sums to its
    /// [`HistogramPart::total`].
    pub fn prototypes(&self) -> &[f32] {
        &self.prototypes
    }

    /// The number of concepts.
    pub fn concept_count(&self) -> usize {
        self.prototypes.len() / self.varying_bins.len()
    }

    /// Returns D, with shape (histograms, concepts).
    pub fn compute_distances(&self, histograms: &[f32]) -> Result<Vec<f32>> {
        let bin_count = self.varying_bins.iter().filter(|&&varies| varies).count();
        compute_intersection_distances(
            &self.select_varying_bins(histograms),
            &self.varying_prototypes,
            bin_count,
        )
    }

    /// Labels one photo's `histograms`, of shape (side, side, bins).
    pub fn label_sectors(&self, histograms: &[f32]) -> Result<TreeLabels> {
        let side = self.shape.side;
        require!(
            self.concept_count() > 0 && histograms.len() == side * side * self.varying_bins.len(),
            "the tree has no concepts, or {} histogram values do not match its shape",
            histograms.len()
        );
        let mut result = TreeLabels {
            labels: vec![0; side * side],
            levels: vec![0; side * side],
        };
        let mut pending = vec![Sector::default()];
        for level in 0..self.shape.depth() {
            let items: Vec<_> = pending
                .iter()
                .flat_map(|&sector| self.compute_sector_histogram(histograms, sector))
                .collect();
            for (sector, label) in std::mem::take(&mut pending)
                .into_iter()
                .zip(self.assign_concepts(&items, level)?)
            {
                let Some(label) = label else {
                    pending.extend(sector.split_into_quadrants());
                    continue;
                };
                for index in sector.iterate_finest_indices(side) {
                    (result.labels[index], result.levels[index]) = (label, level);
                }
            }
        }
        Ok(result)
    }

    /// Returns each item's nearest concept from levels up to `level`, or `None` if the item must be
    /// split.
    fn assign_concepts(&self, items: &[f32], level: usize) -> Result<Vec<Option<usize>>> {
        let available_count: usize = self
            .levels
            .iter()
            .take(level + 1)
            .map(|level| level.concept_prototypes.len())
            .sum();
        if available_count == 0 {
            return Ok(vec![None; items.len() / self.varying_bins.len()]);
        }
        let is_last_level = level + 1 == self.shape.depth();
        let select_label = |distances: &[f32]| {
            let nearest = (0..available_count)
                .min_by(|&left, &right| distances[left].total_cmp(&distances[right]));
            nearest.filter(|&concept| is_last_level || distances[concept] < self.shape.tau)
        };
        Ok(self
            .compute_distances(items)?
            .chunks_exact(self.concept_count())
            .map(select_label)
            .collect())
    }

    /// Returns the indices of the prototypes of `mixture` that would label enough `items` as the
    /// next level.
    fn select_concepts(&self, mixture: &Mixture, items: &[f32]) -> Result<Vec<usize>> {
        let (mut extended_tree, level) = (self.clone(), self.levels.len());
        extended_tree.push_level(TreeLevel {
            mixture: mixture.clone(),
            concept_prototypes: (0..mixture.component_count()).collect(),
        })?;
        let mut counts = vec![0; extended_tree.concept_count()];
        extended_tree
            .assign_concepts(items, level)?
            .into_iter()
            .flatten()
            .for_each(|label| counts[label] += 1);
        let select_above = |threshold| -> Vec<usize> {
            (0..mixture.component_count())
                .filter(|&prototype| counts[self.concept_count() + prototype] > threshold)
                .collect()
        };
        let kept = select_above(CONCEPT_SIZE_THRESHOLD);
        // A very small dataset must still produce at least one concept.
        let needs_fallback =
            kept.is_empty() && self.concept_count() == 0 && level + 1 == self.shape.depth();
        Ok(if needs_fallback {
            select_above(0)
        } else {
            kept
        })
    }

    fn push_level(&mut self, level: TreeLevel) -> Result<()> {
        let (mixture, bin_count) = (&level.mixture, self.varying_bins.len());
        require!(
            mixture.validate()? == bin_count
                && level
                    .concept_prototypes
                    .iter()
                    .all(|&index| index < mixture.component_count()),
            "a tree level must have {bin_count} bins and valid prototype indices"
        );
        for &index in &level.concept_prototypes {
            for part in &self.shape.parts {
                let square_roots = &mixture.means[index * bin_count..][part.bins.clone()];
                let scale = part.total
                    / square_roots
                        .iter()
                        .map(|root| root * root)
                        .sum::<f32>()
                        .max(1e-12);
                self.prototypes
                    .extend(square_roots.iter().map(|root| root * root * scale));
            }
        }
        self.varying_prototypes = self.select_varying_bins(&self.prototypes);
        self.levels.push(level);
        Ok(())
    }

    fn select_varying_bins(&self, histograms: &[f32]) -> Vec<f32> {
        let values = histograms.iter().zip(self.varying_bins.iter().cycle());
        values
            .filter_map(|(&value, varies)| varies.then_some(value))
            .collect()
    }

    /// Returns the mean of the finest-level `histograms` within `sector`.
    fn compute_sector_histogram(&self, histograms: &[f32], sector: Sector) -> Vec<f32> {
        let (bin_count, side) = (self.varying_bins.len(), self.shape.side);
        let mut mean = vec![0.0; bin_count];
        let weight = 1.0 / (side >> sector.level).pow(2) as f32;
        for index in sector.iterate_finest_indices(side) {
            mean.iter_mut()
                .zip(&histograms[index * bin_count..])
                .for_each(|(mean, value)| *mean += weight * value);
        }
        mean
    }
}

impl TreeShape {
    fn depth(&self) -> usize {
        self.side.trailing_zeros() as usize + 1
    }

    fn bin_count(&self) -> usize {
        self.parts.last().map_or(0, |part| part.bins.end)
    }
}

/// A cell of the grid with 2^level sectors per side.
#[derive(Clone, Copy, Default)]
struct Sector {
    level: usize,
    row: usize,
    column: usize,
}

impl Sector {
    fn split_into_quadrants(self) -> [Self; 4] {
        [0, 1, 2, 3].map(|quadrant| Self {
            level: self.level + 1,
            row: 2 * self.row + quadrant / 2,
            column: 2 * self.column + quadrant % 2,
        })
    }

    /// Iterates over the row-major indices of the finest-level sectors within this sector.
    fn iterate_finest_indices(self, side: usize) -> impl Iterator<Item = usize> {
        let sector_side = side >> self.level;
        (0..sector_side * sector_side).map(move |index| {
            (self.row * sector_side + index / sector_side) * side
                + self.column * sector_side
                + index % sector_side
        })
    }
}

/// Marks the bins of the parts that vary between sectors, or all bins if no part varies.
fn find_varying_bins(sectors: &DataMatrix, parts: &[HistogramPart]) -> Vec<bool> {
    let mut varying_bins = vec![false; sectors.row_length];
    for HistogramPart { bins, .. } in parts {
        let first_row = &sectors.values[bins.clone()];
        let differs_from_first = |row: &[f32]| {
            row[bins.clone()]
                .iter()
                .zip(first_row)
                .any(|(value, first_value)| (value - first_value).abs() > CONSTANT_BIN_TOLERANCE)
        };
        varying_bins[bins.clone()].fill(
            sectors
                .values
                .chunks_exact(sectors.row_length)
                .any(differs_from_first),
        );
    }
    if !varying_bins.contains(&true) {
        varying_bins.fill(true);
    }
    varying_bins
}
