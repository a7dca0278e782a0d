//! The concept occurrence vector of any vocabulary: each concept's fraction of the sectors.

use super::{Attribution, ConceptEvidence, Encoder, Vocabulary, sum_evidence_by_item};
use crate::{Photo, Result, schema};

pub(super) struct Occurrences<V> {
    cells: schema::Cells,
    count: usize,
    vocabulary: V,
}

impl<V: Vocabulary> Occurrences<V> {
    pub fn new(cells: &schema::Cells, vocabulary: V) -> Self {
        Self {
            cells: cells.clone(),
            count: vocabulary.describe_concepts().concept_count,
            vocabulary,
        }
    }
}

impl<V: Vocabulary> Encoder for Occurrences<V> {
    fn family(&self) -> &'static str {
        "concepts"
    }

    fn cells(&self) -> &schema::Cells {
        &self.cells
    }

    fn length(&self) -> usize {
        self.count
    }

    fn compute_sums(&self, photo: &Photo) -> Result<Vec<f32>> {
        let mut counts = vec![0.0; self.count];
        self.vocabulary
            .label_sectors(photo)?
            .labels
            .into_iter()
            .for_each(|label| counts[label] += 1.0);
        Ok(counts)
    }

    fn compute_gains(&self, sums: &[f32]) -> Vec<f32> {
        vec![1.0 / sums.iter().sum::<f32>(); sums.len()]
    }

    fn compute_attribution(
        &self,
        photo: &Photo,
        sums: &[f32],
        weights: &[f32],
    ) -> Result<Attribution> {
        let sectors = self.vocabulary.label_sectors(photo)?;
        Ok(Attribution {
            non_spatial_term: 0.0,
            boxes: photo.get_histograms(self.cells.as_sectors()?)?[0].cell_boxes(),
            contributions: sectors.labels.iter().map(|&label| weights[label]).collect(),
            patches: None,
            concepts: Some(ConceptEvidence {
                sectors,
                evidence: sum_evidence_by_item(sums, weights, self.count),
            }),
        })
    }

    fn vocabulary(&self) -> Option<&dyn Vocabulary> {
        Some(&self.vocabulary)
    }
}
