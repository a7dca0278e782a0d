//! Soft concept labels from the occluded background model, pooled with spatial layout.
//!
//! Each sector gets soft labels (see `veduta_mixture::convert_to_soft_labels`), down-weighted where
//! no prototype fits, as on an occluder. They are summed over the whole photo and over overlapping
//! horizontal bands. A region's vector is the square root of its concept frequencies.

use veduta_image::{Projection, WindowShape};
use veduta_kernels::math::{compute_hellinger_gains, find_first_argmax};
use veduta_kernels::require;
use veduta_kernels::rows::compute_row_products;
use veduta_mixture::{OccludedBackground, SoftLabelSettings, convert_to_soft_labels};

use super::{
    Attribution, ConceptDescription, ConceptEvidence, Encoder, SectorLabels, Vocabulary,
    sum_evidence_by_item, validate_band_count,
};
use crate::file::Tensors;
use crate::{Photo, Result, schema};

pub(super) struct SoftConcepts {
    cells: schema::Cells,
    projection: Option<Projection>,
    means: Vec<f32>,
    background: OccludedBackground,
    softening: SoftLabelSettings,
    bands: usize,
    names: Vec<String>,
}

/// A value for each sector and concept.
struct SectorTable {
    shape: [usize; 2],
    values: Vec<f32>,
}

impl SoftConcepts {
    pub fn new(saved: &schema::SoftConcepts, tensors: &Tensors) -> Result<Self> {
        validate_band_count(saved.bands)?;
        let mixture = saved.mixture.load(tensors)?;
        Ok(Self {
            cells: saved.cells.clone(),
            projection: saved
                .projection
                .as_ref()
                .map(|saved| saved.load(1, tensors))
                .transpose()?,
            background: OccludedBackground::new(&mixture)?,
            means: mixture.means,
            softening: SoftLabelSettings {
                temperature: saved.temperature,
                outlier_threshold: saved.outlier_threshold,
                outlier_width: saved.outlier_width,
            },
            bands: saved.bands,
            names: saved.names.clone(),
        })
    }

    fn concept_count(&self) -> usize {
        self.background.shape().0
    }

    fn compute_log_joint(&self, photo: &Photo) -> Result<SectorTable> {
        let [grid] = &*photo.get_single_grid(&self.cells)?;
        let [rows, columns, _] = grid.shape();
        let values = match &self.projection {
            None => self.background.compute_log_joint(grid.values())?,
            Some(projection) => {
                let cells = photo.extract_windows(
                    &self.cells,
                    WindowShape {
                        size: 1,
                        stride: 1,
                        band_count: 1,
                    },
                )?;
                self.background
                    .compute_log_joint(&projection.project_windows(&cells)?)?
            }
        };
        require!(
            !values.is_empty() && values.len() == rows * columns * self.concept_count(),
            "the feature map does not match the concepts' dimension"
        );
        Ok(SectorTable {
            shape: [rows, columns],
            values,
        })
    }

    fn compute_soft_labels(&self, mut table: SectorTable) -> Result<SectorTable> {
        convert_to_soft_labels(&mut table.values, self.concept_count(), self.softening)?;
        Ok(table)
    }

    fn select_labels(&self, log_joint: &SectorTable) -> SectorLabels {
        let select_concept = |sector: &[f32]| {
            let label = find_first_argmax(sector);
            (label, sector[label])
        };
        let (labels, fit_scores): (Vec<_>, _) = log_joint
            .values
            .chunks_exact(self.concept_count())
            .map(select_concept)
            .unzip();
        SectorLabels {
            shape: log_joint.shape,
            levels: vec![0; labels.len()],
            labels,
            fit_scores,
        }
    }

    /// Yields the weight of sector row `row` in the whole photo, and then in each band. It is
    /// interpolated between the two nearest band centres.
    fn compute_region_weights(&self, row: usize, rows: usize) -> impl Iterator<Item = f32> {
        let bands = self.bands as f32;
        let height = ((row as f32 + 0.5) / rows as f32 * bands - 0.5).clamp(0.0, bands - 1.0);
        let weigh_band = move |band: usize| (1.0 - (height - band as f32).abs()).max(0.0);
        std::iter::once(1.0).chain((0..self.bands).map(weigh_band))
    }
}

fn add_scaled(target: &mut [f32], factor: f32, values: &[f32]) {
    target
        .iter_mut()
        .zip(values)
        .for_each(|(sum, value)| *sum += factor * value);
}

impl Encoder for SoftConcepts {
    fn family(&self) -> &'static str {
        "concepts"
    }

    fn cells(&self) -> &schema::Cells {
        &self.cells
    }

    fn length(&self) -> usize {
        (1 + self.bands) * self.concept_count()
    }

    fn compute_sums(&self, photo: &Photo) -> Result<Vec<f32>> {
        let SectorTable {
            shape: [rows, columns],
            values,
        } = self.compute_soft_labels(self.compute_log_joint(photo)?)?;
        let (count, mut sums) = (self.concept_count(), vec![0.0; self.length()]);
        for (row, sectors) in values.chunks_exact(columns * count).enumerate() {
            let mut in_row = vec![0.0; count];
            sectors
                .chunks_exact(count)
                .for_each(|labels| add_scaled(&mut in_row, 1.0, labels));
            for (region, weight) in sums
                .chunks_exact_mut(count)
                .zip(self.compute_region_weights(row, rows))
            {
                add_scaled(region, weight, &in_row);
            }
        }
        Ok(sums)
    }

    fn compute_gains(&self, sums: &[f32]) -> Vec<f32> {
        compute_hellinger_gains(sums, 1 + self.bands)
    }

    fn compute_attribution(
        &self,
        photo: &Photo,
        sums: &[f32],
        weights: &[f32],
    ) -> Result<Attribution> {
        let (log_joint, count) = (self.compute_log_joint(photo)?, self.concept_count());
        let sectors = self.select_labels(&log_joint);
        let SectorTable {
            shape: [rows, columns],
            values,
        } = self.compute_soft_labels(log_joint)?;
        let mut contributions = vec![];
        for (row, labels) in values.chunks_exact(columns * count).enumerate() {
            let mut in_row = vec![0.0; count];
            for (region, weight) in weights
                .chunks_exact(count)
                .zip(self.compute_region_weights(row, rows))
            {
                add_scaled(&mut in_row, weight, region);
            }
            contributions.extend(compute_row_products(&[&in_row], labels));
        }
        let concepts = Some(ConceptEvidence {
            sectors,
            evidence: sum_evidence_by_item(sums, weights, count),
        });
        Ok(Attribution {
            non_spatial_term: 0.0,
            boxes: photo.get_single_grid(&self.cells)?[0].cell_boxes(),
            contributions,
            patches: None,
            concepts,
        })
    }

    fn vocabulary(&self) -> Option<&dyn Vocabulary> {
        Some(self)
    }
}

impl Vocabulary for SoftConcepts {
    fn describe_concepts(&self) -> ConceptDescription {
        let mut description = ConceptDescription {
            concept_count: self.concept_count(),
            names: self.names.clone(),
            ..Default::default()
        };
        if let (Ok(sectors), None) = (self.cells.as_sectors(), &self.projection) {
            description.parts = sectors.list_histogram_parts();
            description.prototypes = self.means.iter().map(|root| root * root).collect();
        }
        description
    }

    fn label_sectors(&self, photo: &Photo) -> Result<SectorLabels> {
        Ok(self.select_labels(&self.compute_log_joint(photo)?))
    }
}
