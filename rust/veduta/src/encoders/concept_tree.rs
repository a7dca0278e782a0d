//! The concept quadtree (Perina, Cristani and Murino 2010) on a photo. `veduta_mixture::Quadtree`
//! has the equations.
//!
//! A pixel's back-projection is the product of the masks of its hue, saturation and value bins, in
//! its sector's histogram.

use veduta_image::sectors::{HsvBins, compute_hsv_bin_map};
use veduta_kernels::require;
use veduta_mixture::{OccludedBackground, Quadtree, TreeLabels, TreeLevel, TreeShape};

use super::occurrences::Occurrences;
use super::{ConceptDescription, SectorLabels, Vocabulary};
use crate::file::Tensors;
use crate::{Photo, Result, schema};

pub(super) struct ConceptTree {
    sectors: schema::Sectors,
    tree: Quadtree,
    names: Vec<String>,
}

impl schema::Sectors {
    /// Returns the shape of a quadtree whose finest grid is this one.
    pub fn to_tree_shape(&self, tau: f32) -> TreeShape {
        TreeShape {
            side: self.side,
            parts: self.list_histogram_parts(),
            tau,
        }
    }
}

impl ConceptTree {
    pub fn load(saved: &schema::ConceptTree, tensors: &Tensors) -> Result<Occurrences<Self>> {
        let load_level = |level: &schema::TreeLevel| -> Result<_> {
            let prototypes = tensors.get_array::<i32>(&level.concept_prototypes, &[None])?;
            Ok(TreeLevel {
                mixture: level.mixture.load(tensors)?,
                concept_prototypes: prototypes.iter().map(|&index| index as usize).collect(),
            })
        };
        let (sectors, levels) = (
            saved.cells.as_sectors()?,
            saved.levels.iter().map(load_level).collect::<Result<_>>()?,
        );
        let tree = Quadtree::new(
            sectors.to_tree_shape(saved.tau),
            levels,
            saved.varying_bins.clone(),
        )?;
        Ok(Occurrences::new(
            &saved.cells,
            Self {
                sectors: sectors.clone(),
                tree,
                names: saved.names.clone(),
            },
        ))
    }

    /// Yields each concept's level, and its index among that level's prototypes.
    fn iterate_origins(&self) -> impl Iterator<Item = (usize, usize)> {
        let levels = self.tree.levels().iter().enumerate();
        levels.flat_map(|(depth, level)| {
            level
                .concept_prototypes
                .iter()
                .map(move |&prototype| (depth, prototype))
        })
    }
}

impl Vocabulary for ConceptTree {
    fn describe_concepts(&self) -> ConceptDescription {
        let bins = self.tree.varying_bins().len();
        let get_peculiarity =
            |(level, prototype): (usize, usize)| match &self.tree.levels()[level].mixture.occlusion
            {
                Some(occlusion) => occlusion.peculiarity[prototype * bins..][..bins].to_vec(),
                None => vec![1.0; bins],
            };
        ConceptDescription {
            concept_count: self.tree.concept_count(),
            names: self.names.clone(),
            parts: self.sectors.list_histogram_parts(),
            prototypes: self.tree.prototypes().to_vec(),
            peculiarity: self.iterate_origins().flat_map(get_peculiarity).collect(),
            varying_bins: self.tree.varying_bins().to_vec(),
            levels: self.iterate_origins().map(|(level, _)| level).collect(),
        }
    }

    fn label_sectors(&self, photo: &Photo) -> Result<SectorLabels> {
        let finest = photo.get_histograms(&self.sectors)?;
        let TreeLabels { labels, levels } = self.tree.label_sectors(finest[0].values())?;
        let distances = self.tree.compute_distances(finest[0].values())?;
        let fit_scores = distances
            .chunks_exact(self.tree.concept_count())
            .zip(&labels)
            .map(|(row, &label)| -row[label])
            .collect();
        Ok(SectorLabels {
            shape: [self.sectors.side; 2],
            labels,
            fit_scores,
            levels,
        })
    }

    fn back_project(&self, photo: &Photo, concept: Option<usize>) -> Result<Vec<f32>> {
        let origins: Vec<_> = self.iterate_origins().collect();
        require!(
            concept.is_none_or(|concept| concept < origins.len()),
            "there are only {} concepts",
            origins.len()
        );
        let models = self
            .tree
            .levels()
            .iter()
            .map(|level| OccludedBackground::new(&level.mixture));
        let models = models.collect::<veduta_kernels::Result<Vec<_>>>()?;
        let (roots, bins) = (
            photo.get_histograms(&self.sectors)?[0].map(f32::sqrt),
            self.tree.varying_bins().len(),
        );
        let mut masks = vec![];
        for (sector, label) in roots
            .values()
            .chunks_exact(bins)
            .zip(self.label_sectors(photo)?.labels)
        {
            let (level, prototype) = origins[concept.unwrap_or(label)];
            masks.extend_from_slice(
                &models[level].compute_masks(sector)?[prototype * bins..][..bins],
            );
        }
        let (image, side, [hues, saturations, values]) =
            (photo.pixels(), self.sectors.side, self.sectors.bins);
        let compute_salience = |(pixel, bin): (usize, u16)| {
            let (y, x, bin) = (
                pixel / image.width(),
                pixel % image.width(),
                usize::from(bin),
            );
            let mask =
                &masks[(y * side / image.height() * side + x * side / image.width()) * bins..];
            mask[bin / (saturations * values)]
                * mask[hues + bin / values % saturations]
                * mask[hues + saturations + bin % values]
        };
        Ok(compute_hsv_bin_map(image, HsvBins::new(self.sectors.bins)?)
            .into_iter()
            .enumerate()
            .map(compute_salience)
            .collect())
    }
}
