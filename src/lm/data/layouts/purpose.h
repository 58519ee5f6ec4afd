/* Why records are being read. */
#ifndef PLIANT_LM_DATA_LAYOUTS_PURPOSE_H
#define PLIANT_LM_DATA_LAYOUTS_PURPOSE_H

/* What the records are for, which changes how a chat is rendered. */
typedef enum { DATA_TO_READ, DATA_TO_CONTINUE, DATA_TO_LEARN, DATA_TO_ENCODE } data_purpose;

#endif
