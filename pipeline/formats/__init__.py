"""File formats: images, DICOM, tables, tars and reports, and the records that refer to them."""
