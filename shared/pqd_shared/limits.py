"""Every limit on size, count and rate, in one place. docs/reference/limits.md explains them to users."""

# Window files
WINDOW_SAMPLES = 100  # One resampled cycle of one phase: the classifier's input.
MAX_WINDOW_PU = 10.0  # Above any surge that 100 samples per cycle resolve, and below unscaled volts.
MAX_LINE_BYTES = 1 << 20  # A window is 2 kB, and a recorder's widest row 10 kB.
MAX_TITLE_LINES = 200  # Oscilloscopes write up to 40 lines of settings above their samples.

# Recordings
MIN_RATE_HZ = 300  # Six samples per cycle at 50 Hz. A slower file contains RMS envelopes.
MAX_RATE_HZ = 100_000_000  # Above any oscilloscope setting that records two cycles.
MAX_SPAN_S = 10 * 366 * 86_400  # Of one recording. A longer span means a corrupt timestamp.
MAX_VOLTS = 1e12  # Above any grid voltage or 32-bit ADC count. Its square still fits a float32.
MAX_TIME_MULTIPLIER = 1e9  # COMTRADE `timemult` and its inverse: timestamp units of 1 fs to 17 minutes.
MAX_CHANNELS = 2048  # In a table, an array or a WAV. Large fault recorders have a few hundred.
MAX_CIRCUITS = 64  # In one recording; each needs its own monitor.
MAX_STREAMS = 64  # Sampled-value streams on one interface. A gigabit link fits 200; a bay has about 20.
MAX_CONFIG_BYTES = 4 << 20  # Of a COMTRADE configuration; one of 1,000 channels is 100 kB.

# The monitor's store
CAPTURE_BUDGET_BYTES = 500_000_000  # About 5,000 three-phase faults at 128 samples a cycle.
MAX_HEALTHY_WINDOWS = 3_000  # 1.2 MB, and more than a site trains on in a round.
MAX_UNSTORED_RECORDS = 10_000  # Events, and trends, buffered in memory while the disk is full.

# The federation
MAX_MESSAGE_BYTES = 16_000  # Small enough not to starve the keepalive on a 3 kB/s link.
MIN_LINK_BYTES_PER_S = 2_500  # The payload rate that transfer timeouts assume: 3 kB/s, less overhead.
CHUNK_BYTES = 15_600  # Leaves space for the signature and the other fields.
MAX_SITES = 2_000  # The largest network's updates then take 1.2 GB.
MAX_WEIGHT_CHANGE = 1e4  # Honest training moves a weight by less than 1 in a round.
MAX_CLAIMED_SAMPLES = 10**8
MAX_INVITE_BYTES = 64_000  # Fits a certificate chain.
HEARTBEAT_BURST, HEARTBEATS_PER_S = 30, 2.0  # Per site. An honest site sends a few per round.
MODEL_BURST, MODELS_PER_S = 4, 1 / 30  # Complete downloads of one model, per site.
HEARTBEAT_REQUEST_BURST, HEARTBEAT_REQUESTS_PER_S = 10, 1 / 30  # Requests can be replayed on a metered link.
REJECTION_BURST, REJECTIONS_PER_S = 100, 5.0  # In total, to all unauthenticated senders.
INBOX_BYTES = 300_000_000  # Unread, in total: an update of `compact` from each of 2,000 sites.
INBOX_BYTES_PER_SENDER = 1_600_000  # Two of the largest updates, so that no sender fills the inbox.
OUTBOX_MESSAGES = 24_000  # Unsent: `compact` and a manifest to each of 2,000 sites.
EVENTS_PER_HEARTBEAT = 40
MAX_SUMMARY_BATCH_BYTES = 12_000  # Packed event summaries. The largest heartbeat then fits one message.
EVENTS_PER_SITE = 2_000  # Summaries that the coordinator retains, newest first: 0.3 MB.
VERDICT_ROUNDS = 2_000  # Retention of per-site verdicts. Round totals are never deleted.
COORDINATOR_MODEL_BYTES = 500_000_000  # The oldest models are deleted above this: 4,000 `compact` versions.
SITE_MODELS = 20  # Global models that a site retains, in addition to the in-use and pinned models.
MAX_REQUEST_BYTES = 8_000_000  # An HTTP body: about 4,000 windows as text.

# Deployment
MIN_PASSPHRASE_CHARACTERS = 8  # Of a backup.
MAX_TOPIC_BYTES = 256  # Of the alarm topic: the limit of the strictest hosted brokers.
MAX_QUEUED_ALARMS = 10_000  # 4 MB: a week of outage at a site with an event every two minutes.

# Pages and reports
MAX_PAGE_ROWS = 1_000  # In one API response; the rest are on later pages.
MAX_NOTE_CHARACTERS = 500  # Of a label's note.
MAX_REPORT_EVENTS = 500  # Listed in one table of a report, most severe first. CSV has them all.
MAX_REPORT_WAVEFORMS = 12  # Each is about 80 kB and half a printed page.
MAX_IDLE_CONNECTIONS = 128  # HTTP, with no authenticated request in progress. The oldest is closed.
MAX_PENDING_REQUESTS = 128  # Authenticated. With the idle ones, a quarter of the usual 1,024 descriptors.
MAX_CONCURRENT_UPLOADS = 2  # Large HTTP bodies in memory. The others wait unread.
UPLOAD_TIMEOUT_S = 20  # With no byte of a body, after which its slot goes to the next upload.
