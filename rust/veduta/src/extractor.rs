//! The feature extractor: one preprocessing, and the encoders that share it.

use std::ops::Range;

use veduta_image::ImageView;
use veduta_kernels::require;

use crate::encoders::{self, Attribution, ConceptDescription, Encoder, Vocabulary};
use crate::file::Tensors;
use crate::schema::{self, Cells, Preprocessing};
use crate::{Photo, Result};

/// A head for a longer vector would not fit in memory.
const MAX_ENCODER_LENGTH: usize = 1 << 28;

/// Fitted encoders, whose vectors are concatenated.
pub struct FeatureExtractor {
    preprocessing: Preprocessing,
    encoders: Vec<Box<dyn Encoder>>,
    spans: Vec<Range<usize>>,
}

/// A feature vector as the element-wise product of its sums and gains; see [`encoders`].
pub(crate) struct FactoredVector {
    sums: Vec<f32>,
    gains: Vec<f32>,
}

impl FactoredVector {
    pub fn to_vector(&self) -> Vec<f32> {
        self.sums
            .iter()
            .zip(&self.gains)
            .map(|(sum, gain)| sum * gain)
            .collect()
    }
}

impl FeatureExtractor {
    /// Validates the encoders in `saved`, and packs their weights for this CPU.
    pub fn new(saved: &schema::FeatureExtractor, tensors: &Tensors) -> Result<Self> {
        let encoders = saved
            .encoders
            .iter()
            .map(|encoder| encoders::load_encoder(encoder, tensors));
        let mut extractor = Self {
            preprocessing: saved.preprocessing.clone(),
            encoders: encoders.collect::<Result<_>>()?,
            spans: vec![],
        };
        require!(!extractor.encoders.is_empty(), "there are no encoders");
        for encoder in &extractor.encoders {
            let (start, length) = (extractor.length(), encoder.length());
            require!(
                (1..MAX_ENCODER_LENGTH).contains(&length),
                "an encoder has {length} values"
            );
            extractor.spans.push(start..start + length);
            encoder.cells().validate()?;
            if let Cells::Network { name, .. } = encoder.cells() {
                require!(
                    saved.networks.contains_key(name),
                    "the network {name} is missing"
                );
            }
        }
        for network in saved.networks.values() {
            tensors.get_array::<u8>(&network.graph, &[None])?;
        }
        for description in extractor.vocabularies().map(Vocabulary::describe_concepts) {
            require!(
                [0, description.concept_count].contains(&description.names.len()),
                "there must be one name for each concept"
            );
        }
        extractor.validate_encoders()?;
        Ok(extractor)
    }

    /// Encodes a synthetic photo, so that inconsistent parameters fail at load time. No network is run.
    fn validate_encoders(&self) -> Result<()> {
        let pixels: [u8; 64] = std::array::from_fn(|index| 200 * u8::from(index % 8 <= index / 8));
        let photo = self.prepare(ImageView::new(&pixels, 8, 8, 1)?)?;
        for encoder in self
            .encoders
            .iter()
            .filter(|encoder| !matches!(encoder.cells(), Cells::Network { .. }))
        {
            let sums = encoder.compute_sums(&photo)?;
            let is_finite = sums
                .iter()
                .zip(encoder.compute_gains(&sums))
                .all(|(sum, gain)| (sum * gain).is_finite());
            require!(is_finite, "an encoder gives NaN or infinity");
        }
        Ok(())
    }

    /// The preprocessing settings.
    pub fn preprocessing(&self) -> &Preprocessing {
        &self.preprocessing
    }

    /// Prepares upright sRGB or grey pixels.
    pub fn prepare(&self, image: ImageView) -> Result<Photo> {
        Photo::new(image, &self.preprocessing)
    }

    /// The length of a feature vector.
    pub fn length(&self) -> usize {
        self.spans.last().map_or(0, |span| span.end)
    }

    /// The encoders, each with the range of its features.
    pub fn encoders(&self) -> impl Iterator<Item = (&dyn Encoder, Range<usize>)> {
        self.encoders
            .iter()
            .map(Box::as_ref)
            .zip(self.spans.iter().cloned())
    }

    /// The concept vocabularies of the encoders that have one.
    pub fn vocabularies(&self) -> impl Iterator<Item = &dyn Vocabulary> {
        self.encoders
            .iter()
            .filter_map(|encoder| encoder.vocabulary())
    }

    /// Describes each vocabulary. Unnamed concepts are numbered from 1, across all vocabularies.
    pub fn describe_concepts(&self) -> Vec<ConceptDescription> {
        let assign_names = |offset: &mut usize, mut description: ConceptDescription| {
            if description.names.is_empty() {
                description.names = (1..=description.concept_count)
                    .map(|number| format!("concept {}", *offset + number))
                    .collect();
            }
            *offset += description.concept_count;
            Some(description)
        };
        self.vocabularies()
            .map(Vocabulary::describe_concepts)
            .scan(0, assign_names)
            .collect()
    }

    /// Writes a photo's vector to `output`, which has [`Self::length`] values, and releases its grids.
    pub fn encode_into(&self, photo: &Photo, output: &mut [f32]) -> Result<()> {
        for (encoder, span) in self.encoders() {
            let sums = encoder.compute_sums(photo)?;
            for ((value, sum), gain) in output[span]
                .iter_mut()
                .zip(&sums)
                .zip(encoder.compute_gains(&sums))
            {
                *value = sum * gain;
            }
        }
        photo.release_grids();
        Ok(())
    }

    /// Returns the feature vector of `photo`.
    pub fn encode_photo(&self, photo: &Photo) -> Result<Vec<f32>> {
        let mut vector = vec![0.0; self.length()];
        self.encode_into(photo, &mut vector)?;
        Ok(vector)
    }

    pub(crate) fn compute_factors(&self, photo: &Photo) -> Result<FactoredVector> {
        let mut factors = FactoredVector {
            sums: vec![],
            gains: vec![],
        };
        for encoder in &self.encoders {
            let sums = encoder.compute_sums(photo)?;
            factors.gains.extend(encoder.compute_gains(&sums));
            factors.sums.extend(sums);
        }
        Ok(factors)
    }

    /// Returns each encoder's family, and its attribution of `weights · vector`.
    pub(crate) fn compute_attributions(
        &self,
        photo: &Photo,
        factors: &FactoredVector,
        weights: &[f32],
    ) -> Result<Vec<(&'static str, Attribution)>> {
        let sum_weights: Vec<_> = weights
            .iter()
            .zip(&factors.gains)
            .map(|(weight, gain)| weight * gain)
            .collect();
        let attribute_encoder = |(encoder, span): (&dyn Encoder, Range<usize>)| {
            Ok((
                encoder.family(),
                encoder.compute_attribution(
                    photo,
                    &factors.sums[span.clone()],
                    &sum_weights[span],
                )?,
            ))
        };
        self.encoders().map(attribute_encoder).collect()
    }
}
